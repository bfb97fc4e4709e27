"""verl: Hydra overrides on one of its trainers' commands, and its YAML."""

import re

from moeconf.readers.reading import File, Reading
from moeconf.syntax.commands import Command
from moeconf.syntax.document import Document
from moeconf.syntax.logs.printout import Printout
from moeconf.trainers.common.record import Commands, ConfigFiles, Logs, Overrides, Trainer
from moeconf.trainers.common.vocabulary import Vocabulary
from moeconf.trainers.verl.configs import CONFIG_NAMES

_OWN_KEY = r"\+*actor_rollout_ref\.(actor|ref)\.|(model_)?engine=megatron$"
_OF_PPO = Printout("{'actor_rollout_ref': ", r"\{'actor_rollout_ref'")
_OF_SFT = Printout("{'model': {'_target_': 'verl.", r"(?<!: )\{'model': \{'_target_': 'verl\.")


def recognises(document: Document) -> bool:
    if "num_layers" in document.root:
        return False
    if _has_own_keys(document) or CONFIG_NAMES.intersection(getattr(document, "built_in", ())):
        return True
    engine = document.root.get("engine")
    return isinstance(engine, dict) and _has_own_keys(Document(engine))


def _has_own_keys(document: Document) -> bool:
    has_section = document.has_section("actor_rollout_ref", "override_transformer_config")
    return has_section or document.is_made_by("verl.")


def read(file: File) -> list[Reading]:
    from moeconf.trainers.verl.jobs import read_jobs
    from moeconf.trainers.verl.launch import launch_of_file

    return read_jobs(file, *launch_of_file(file))


def runs(command: Command) -> bool:
    """A recipe has a program of its own, and is known by its keys."""
    program = command.program.replace("/", ".")
    if re.search(r"\bverl\.trainer\.(main_ppo|\w*sft_trainer)", program):
        return True
    return any(re.match(_OWN_KEY, word.text) for word in command.words)


def read_command(command: Command, file: File) -> list[Reading]:
    from moeconf.trainers.verl.jobs import read_jobs
    from moeconf.trainers.verl.launch import launch_of_command

    entry = (__name__, repr(command))
    if entry not in file.cache:
        file.cache[entry] = launch_of_command(command, file)
    return read_jobs(file, *file.cache[entry])


def vocabulary(file: File, command: Command | None) -> Vocabulary:
    from moeconf.trainers.verl.terms import vocabulary_of

    return vocabulary_of(file, command)


def read_printed(file: File) -> list[Reading]:
    from moeconf.trainers.verl import logs

    return logs.read_config(file)


def read_overrides(command: Command, file: File) -> list[Reading]:
    from moeconf.trainers.verl import logs

    return logs.read_overrides(command, file) if runs(command) else []


TRAINER = Trainer(
    "verl",
    ConfigFiles(recognises, read, ("actor_rollout_ref", "engine", "trainer"), CONFIG_NAMES),
    Commands(runs, read_command),
    logs=Logs({_OF_PPO: read_printed, _OF_SFT: read}, Overrides(read_overrides)),
    vocabulary=vocabulary,
)
