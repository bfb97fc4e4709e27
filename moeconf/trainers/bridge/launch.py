"""From the words of one of Bridge's programs to a recipe, its options and its overrides."""

import math
from typing import NamedTuple

from moeconf.config.plain import shorten
from moeconf.config.suggestions import suggest
from moeconf.gaps import Gap, Missing
from moeconf.readers.values import FIELDS, Place
from moeconf.rules.hydra import ABSENT_KEY
from moeconf.syntax.commands import Command, inputs_among
from moeconf.syntax.hydra.overrides import Override, split_words
from moeconf.syntax.hydra.tree import ABSENT, Refused, Tree, Unsettled, path_of
from moeconf.syntax.limits import MOST_FINDINGS, check_depth
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.bridge import effects, recipes, tables
from moeconf.trainers.bridge.adapters import SHARING_KEYS
from moeconf.trainers.bridge.effects import Effect
from moeconf.trainers.bridge.options import Given, split_options
from moeconf.trainers.bridge.paths import field_at, section_of
from moeconf.trainers.bridge.programs import Program, name_of, program_of
from moeconf.trainers.bridge.recipes import Recipe
from moeconf.trainers.bridge.resuming import READ_KEYS

_GPU_FACTORS = {
    Program.SLURM: ("nodes", "gpus_per_node"),
    Program.NEMO_RUN: ("nodes", "devices"),
    Program.PERFORMANCE: ("num_gpus",),
}
_ALSO_READ = ("dataset.seq_length", "mixed_precision", "peft.dim")
_ONLY_FOR_MEMORY = ("peft.dropout", *(f"peft.{key}" for key in SHARING_KEYS))
_FOLDERS = {
    "load_dir": "load",
    "save_dir": "save",
    "pretrained_checkpoint": "pretrained_checkpoint",
}
"""The options that stand for keys of the section `checkpoint`."""


class BridgeLaunch(NamedTuple):
    program: Program
    recipe: Recipe
    tree: Tree
    """The overrides whose values are known."""
    unknown: frozenset[str]
    """The keys of the others."""
    options: dict[str, Given]
    effects: dict[str, Effect]
    options_win: bool
    """Whether the options are applied after the overrides."""
    gpus: tuple[int, Place] | None
    remarks: Remarks


def launch_of(command: Command) -> BridgeLaunch:
    program, remarks = program_of(command), Remarks()
    assert program
    is_performance = program is Program.PERFORMANCE
    declared = tables.options_of(program.value)
    if not is_performance:  # the launchers hand on to run_recipe.py what they do not know
        declared = tables.options_of(Program.RECIPE.value) | declared
    options, words = split_options(command.words, declared, is_performance, remarks)
    from_library = "use_recipes" in options or name_of(command) == "run_recipe"
    if is_performance:
        recipe = recipes.of_performance(options, from_library, remarks)
    else:
        recipe = recipes.of_training(options, remarks)
    for dest in sorted(effects.HEEDED & options.keys()):
        remarks.gaps += options[dest].gaps()
    tree, unknown = _applied(split_words(words, (), remarks)[1], remarks)
    options_win = is_performance and not from_library
    return BridgeLaunch(
        program=program,
        recipe=recipe,
        tree=_with_folders(tree, options, options_win),
        unknown=unknown,
        options=options,
        effects=effects.of_options(options, of_benchmark=options_win),
        options_win=options_win,
        gpus=_gpus(program, command, options, remarks),
        remarks=remarks,
    )


def _applied(overrides: list[Override], remarks: Remarks) -> tuple[Tree, frozenset[str]]:
    tree, unknown = Tree(), set()
    # Bridge passes over a key that is deleted, and so keeps the recipe's value.
    last = {each.key: each for each in overrides if each.sign != "~"}
    for key, override in last.items():
        value, path = override.value, path_of(key)
        check_depth(len(path), override.location)
        if path[0] not in tables.SECTIONS and not override.sign and _report(override, remarks):
            continue
        if isinstance(value, str) and "${" in value:  # it may name any key of the recipe
            value = Unsettled()
        if not isinstance(value, Unsettled) or key in READ_KEYS:
            tree.put(path, value, override.location)
        elif key in _ONLY_FOR_MEMORY:
            unknown.add(key)
        elif field_at(key) or key in _ALSO_READ:
            unknown.add(key)
            if not isinstance(value, Refused):
                remarks.gaps.append(Gap(Missing.KEY, key, inputs_among(value.causes)))
    return tree, frozenset(unknown)


def _with_folders(tree: Tree, options: dict[str, Given], options_win: bool) -> Tree:
    for dest, key in _FOLDERS.items():
        option, path = options.get(dest), ("checkpoint", key)
        if option and (options_win or tree.at(path) is ABSENT):
            tree.put(path, option.value, option.location)
    return tree


def _report(override: Override, remarks: Remarks) -> bool:
    """Report a key outside every section, unless another version of Bridge may have it."""
    if len(remarks.findings) >= MOST_FINDINGS:
        return True
    first, dot, rest = override.key.partition(".")
    if first in FIELDS:
        meant = f"{section_of(first)}.{first}"
    elif section := suggest(first, tables.SECTIONS):
        meant = section + dot + rest
    else:
        return False
    message = f"the config has no key {shorten(override.key, 200)}"
    hint = f"Did you mean {shorten(meant, 200)}?"
    remarks.report(ABSENT_KEY, message, override.location, [override.key], hint)
    return True


def _gpus(
    program: Program, command: Command, options: dict[str, Given], remarks: Remarks
) -> tuple[int, Place] | None:
    """The count that the options give, for a program that starts the ranks itself."""
    dests = _GPU_FACTORS.get(program, ())
    is_one_rank = program is Program.PERFORMANCE and name_of(command) != "setup_experiment"
    if not dests or dests[-1] not in options or (is_one_rank and command.gpus):
        return None
    factors = [options[dest] for dest in dests if dest in options]
    if all(factor.is_known and factor.value > 0 for factor in factors):
        place = Place(factors[-1].location, " ".join(factor.spelling for factor in factors))
        return math.prod(factor.value for factor in factors), place
    causes = [cause for each in factors if not each.is_known for cause in each.value.causes]
    remarks.gaps.append(Gap(Missing.GPU_COUNT, "", inputs_among(causes)))
    return None
