"""LlamaFactory's training YAML, for its Megatron Bridge and mcore_adapter back ends."""

from moeconf.readers.coverage import Coverage
from moeconf.readers.reading import File, Reading
from moeconf.syntax.commands import Command
from moeconf.syntax.document import Document
from moeconf.trainers.common.record import ConfigFiles, Trainer
from moeconf.trainers.common.vocabulary import Vocabulary


def recognises(document: Document) -> bool:
    return "model_name_or_path" in document.root


def coverage(document: Document) -> Coverage | None:
    from moeconf.trainers.llamafactory import names

    return names.coverage(document)


def read(file: File) -> list[Reading]:
    from moeconf.trainers.llamafactory import job

    return job.read(file)


def vocabulary(file: File, command: Command | None) -> Vocabulary:
    from moeconf.trainers.llamafactory.terms import vocabulary_of

    return vocabulary_of(file, command)


TRAINER = Trainer(
    "LlamaFactory",
    ConfigFiles(recognises, read, coverage=coverage),
    vocabulary=vocabulary,
)
