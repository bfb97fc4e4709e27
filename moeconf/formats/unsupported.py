"""Files of trainers that have no reader, which must not pass for another format."""

from moeconf.formats.document import Document
from moeconf.formats.limits import Refusal
from moeconf.formats.reading import File, Reading
from moeconf.rules.files import OTHER_TRAINER


def _trainer_of(document: Document) -> str | None:
    if document.has_section("policy"):
        return "NeMo-RL"
    if document.has_section("actor_rollout_ref", "override_transformer_config"):
        return "verl"
    return "verl" if document.is_made_by("verl.") else None


def recognises(document: Document) -> bool:
    return _trainer_of(document) is not None


def read(file: File) -> list[Reading]:
    trainer = _trainer_of(file.document)
    raise Refusal(OTHER_TRAINER, f"this is a config for {trainer}, which is not read yet")
