"""ms-swift's `megatron sft|pt|rlhf|export`, as a command or as the YAML that the command takes."""

from moeconf.readers.coverage import Coverage
from moeconf.readers.reading import File, Reading
from moeconf.syntax.commands import Command
from moeconf.syntax.document import Document
from moeconf.syntax.logs.printout import Printout
from moeconf.trainers.common.record import Commands, ConfigFiles, Logs, Trainer
from moeconf.trainers.common.vocabulary import Vocabulary
from moeconf.trainers.swift.stages import STAGES, stage_of


def recognises(document: Document) -> bool:
    root = document.root
    names_model = isinstance(root.get("model"), str) and "num_layers" not in root
    return names_model or not root.keys().isdisjoint(("mcore_model", "tuner_type", "rlhf_type"))


def coverage(document: Document) -> Coverage | None:
    from moeconf.trainers.swift import launch

    return launch.coverage(document)


def read(file: File) -> list[Reading]:
    from moeconf.trainers.swift import launch

    return launch.read(file)


def runs(command: Command) -> bool:
    return stage_of(command) is not None


def read_command(command: Command, file: File) -> list[Reading]:
    from moeconf.trainers.swift import launch

    return launch.read_command(command, file)


def vocabulary(file: File, command: Command | None) -> Vocabulary:
    from moeconf.trainers.swift.terms import vocabulary_of

    return vocabulary_of(file, command)


def read_printed(file: File) -> list[Reading]:
    from moeconf.trainers.swift import logs

    return logs.read_config(file)


TRAINER = Trainer(
    "ms-swift",
    ConfigFiles(recognises, read, coverage=coverage),
    Commands(runs, read_command, executables={"megatron": STAGES}),
    logs=Logs(
        {Printout("args: Megatron", r"Megatron\w+Arguments\("): read_printed}, gpus=", world_size: "
    ),
    vocabulary=vocabulary,
)
