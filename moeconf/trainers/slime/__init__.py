"""slime, and the forks that share its command line: Megatron's flags, and its own beside them."""

import re
from typing import TYPE_CHECKING

from moeconf.readers.reading import File, Reading
from moeconf.syntax.commands import Command
from moeconf.trainers.common.record import Commands, FlagFiles, Logs, TableRows, Trainer
from moeconf.trainers.common.vocabulary import Vocabulary

if TYPE_CHECKING:
    from moeconf.readers.logs import PrintedArguments

_ROWS = frozenset({"actor_num_nodes", "rollout_batch_size"})
_OF_A_JOB = ("--actor-num-", "--rollout-batch-size", "--rollout-num-gpus")
_TOOL = r"convert|serve|\btools[./]|\bslime\w*[./]"


def runs(command: Command) -> bool:
    return any(word.text.startswith(_OF_A_JOB) for word in command.words)


def is_tool(command: Command) -> bool:
    """slime's converters and servers take its model's flags too, but have no rollouts or actor."""
    names_checkpoint = any(word.text.startswith("--hf-checkpoint") for word in command.words)
    return names_checkpoint and re.search(_TOOL, command.program) is not None


def read_command(command: Command, file: File) -> list[Reading]:
    from moeconf.trainers.slime.job import read_job

    return [read_job(command, file)]


def read_model_file(command: Command, file: File) -> list[Reading]:
    from moeconf.trainers.slime.phases import without_a_launch

    (reading,) = read_command(command, file)
    reading.gpus, flags = None, reading.views["flags"]
    has_layout = any(name.endswith("_parallel_size") for name in (*flags.written, *file.overrides))
    reading.phases = None if has_layout else without_a_launch
    if "seq_length" not in flags.written:  # the launch that sources this file may give one
        flags.values.pop("seq_length", None)
    reading.notes.append("this model file starts nothing, so it was checked with slime's defaults")
    return [reading]


def add_to_table(reading: Reading, printed: "PrintedArguments", file: File) -> None:
    from moeconf.trainers.slime import logs

    logs.add_to_table(reading, printed, file)


def vocabulary(file: File, command: Command | None) -> Vocabulary:
    from moeconf.trainers.slime.terms import vocabulary_of

    return vocabulary_of(file, command)


TRAINER = Trainer(
    "slime",
    commands=Commands(runs, read_command, is_tool),
    flag_files=FlagFiles("MODEL_ARGS", read_model_file),
    logs=Logs(table=TableRows(_ROWS, add_to_table)),
    vocabulary=vocabulary,
)
