"""Bridge's programs that start a recipe, and how to tell them from others of the same name."""

import enum
import os

from moeconf.syntax.commands import Command


class Program(enum.Enum):
    """Each value is its path below `scripts/`, and its section of the table."""

    RECIPE = "training/run_recipe.py"
    SLURM = "training/setup_experiment.py"
    NEMO_RUN = "training/launch_with_nemo_run.py"
    PERFORMANCE = "performance/run_script.py"
    """It shares its options with the other programs of its folder."""


_OF_PERFORMANCE = ("setup_experiment", "run_script", "run_recipe", "bootstrap")
_OF_TRAINING = {
    "run_recipe": Program.RECIPE,
    "setup_experiment": Program.SLURM,
    "launch_with_nemo_run": Program.NEMO_RUN,
}


def name_of(command: Command) -> str:
    """The program's file without `.py`, also where it is started as a module."""
    return os.path.basename(command.program).removesuffix(".py").rpartition(".")[2]


def program_of(command: Command) -> Program | None:
    name, folder = name_of(command), command.program.replace(".", "/")
    if name not in _OF_PERFORMANCE and name not in _OF_TRAINING:
        return None
    options = {word.text.partition("=")[0] for word in command.words}
    if not options or options & {"-h", "--help"}:
        return None
    if options & {"-mr", "--model_recipe_name"} or "scripts/performance/" in folder:
        return Program.PERFORMANCE if name in _OF_PERFORMANCE else None
    names_a_recipe = "--recipe" in options or {"--model", "--mode"} <= options
    is_in_its_place = "scripts/training/" in folder
    return _OF_TRAINING.get(name) if names_a_recipe or is_in_its_place else None
