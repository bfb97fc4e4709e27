"""Megatron Bridge: the launch of a recipe, a file of overrides for one, and its whole config."""

from typing import Any

from moeconf.readers.coverage import Coverage
from moeconf.readers.reading import File, Reading
from moeconf.syntax.commands import Command
from moeconf.syntax.document import Document
from moeconf.syntax.logs.printout import Printout
from moeconf.trainers.bridge.programs import program_of
from moeconf.trainers.common.record import Commands, ConfigFiles, Logs, Trainer
from moeconf.trainers.common.vocabulary import Vocabulary

_DUMP = Printout("_target_: megatron.bridge.training.config.ConfigContainer", "^_target_", "yaml")
_SUMMARY = Printout("Configuration Summary (Non-Default", r"^\[\w+\] ", "sections", is_summary=True)


def recognises(document: Document) -> bool:
    is_flat = document.root.keys() & {"num_layers", "hidden_size", "num_attention_heads"}
    sections = ("model", "train", "optimizer", "mixed_precision", "comm_overlap", "checkpoint")
    return document.is_made_by("megatron.bridge.") or (
        document.has_section(*sections) and not is_flat
    )


def coverage(document: Document) -> Coverage | None:
    from moeconf.trainers.bridge import sections

    return sections.coverage(document)


def read(file: File) -> list[Reading]:
    from moeconf.trainers.bridge import job

    return job.read(file)


def runs(command: Command) -> bool:
    return program_of(command) is not None


def read_command(command: Command, file: File) -> list[Reading]:
    from moeconf.trainers.bridge import launch, recipe_job

    entry = (__name__, repr(command))
    if entry not in file.cache:
        file.cache[entry] = launch.launch_of(command)
    return [recipe_job.read(file.cache[entry], file)]


def as_mapping(config: Any) -> dict[str, Any] | None:
    bases = [(base.__module__, base.__name__) for base in type(config).__mro__]
    if ("megatron.bridge.training.config", "ConfigContainer") not in bases:
        return None
    from moeconf.trainers.bridge.objects import dump_of

    return dump_of(config)


def vocabulary(file: File, command: Command | None) -> Vocabulary:
    from moeconf.trainers.bridge.terms import vocabulary_of

    return vocabulary_of(file, command)


def read_printed(file: File) -> list[Reading]:
    from moeconf.trainers.bridge import logs

    return logs.read_config(file)


def read_summary(file: File) -> list[Reading]:
    from moeconf.trainers.bridge import logs

    return logs.read_summary(file)


TRAINER = Trainer(
    "Megatron Bridge",
    ConfigFiles(recognises, read, ("model",), coverage=coverage),
    Commands(runs, read_command),
    as_mapping=as_mapping,
    logs=Logs({_DUMP: read_printed, _SUMMARY: read_summary}),
    vocabulary=vocabulary,
)
