"""Megatron Bridge: a dump of its whole config, or the overrides of a Python recipe."""

from moeconf.readers.coverage import Coverage
from moeconf.readers.reading import File, Reading
from moeconf.syntax.document import Document
from moeconf.trainers.common.record import ConfigFiles, Trainer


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


TRAINER = Trainer("Megatron Bridge", ConfigFiles(recognises, read, ("model",), coverage=coverage))
