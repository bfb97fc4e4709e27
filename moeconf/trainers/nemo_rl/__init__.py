"""NeMo-RL: its YAML, and `examples/run_*.py --config FILE key=value`."""

import re

from moeconf.readers.coverage import Coverage
from moeconf.readers.reading import File, Reading
from moeconf.syntax.commands import Command
from moeconf.syntax.document import Document
from moeconf.syntax.logs.printout import Printout
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.common.record import Commands, ConfigFiles, Logs, Overrides, Trainer
from moeconf.trainers.common.vocabulary import Vocabulary

_PROGRAM = r"(?:^|[/.])run_(\w*(?:grpo|ppo|dpo|sft|rm|distillation)\w*)(?:\.py)?$"


def recognises(document: Document) -> bool:
    return document.has_section("policy") and "num_layers" not in document.root


def coverage(document: Document) -> Coverage | None:
    from moeconf.trainers.nemo_rl import tables

    return tables.coverage(document)


def read(file: File) -> list[Reading]:
    from moeconf.syntax.hydra.tree import Tree
    from moeconf.trainers.common.keys import HydraLaunch
    from moeconf.trainers.nemo_rl.jobs import read_jobs

    return read_jobs(file, HydraLaunch(Tree.of(file.document), Remarks()))


def runs(command: Command) -> bool:
    """Other projects have a run_sft.py too, but give it flags."""
    texts = [word.text for word in command.words]
    if any(re.match(r"\+*policy\.megatron_cfg\.", text) for text in texts):
        return True
    flags = {text.partition("=")[0] for text in texts if text.startswith("-")}
    has_config = flags == {"--config"} or (not flags and "examples" in command.program)
    return has_config and bool(re.search(_PROGRAM, command.program))


def read_command(command: Command, file: File) -> list[Reading]:
    from moeconf.trainers.nemo_rl.command import launch_of
    from moeconf.trainers.nemo_rl.jobs import read_jobs

    entry = (__name__, repr(command))
    if entry not in file.cache:
        file.cache[entry] = launch_of(command, file)
    return read_jobs(file, file.cache[entry])


def read_overrides(command: Command, file: File) -> list[Reading]:
    """A job that fails before it prints its final config leaves only these."""
    from moeconf.trainers.nemo_rl import logs

    return logs.read_overrides(command, file)


def vocabulary(file: File, command: Command | None) -> Vocabulary:
    from moeconf.trainers.nemo_rl.terms import vocabulary_of

    return vocabulary_of(file, command)


TRAINER = Trainer(
    "NeMo-RL",
    ConfigFiles(recognises, read, ("policy", "cluster"), coverage=coverage),
    Commands(runs, read_command),
    logs=Logs(
        {Printout("Final config:", r"^\{'|^\w*Config\("): read},
        Overrides(read_overrides, "Overrides: [", {"--config": "Loaded configuration from: "}),
    ),
    vocabulary=vocabulary,
)
