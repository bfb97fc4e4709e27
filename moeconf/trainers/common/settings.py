"""What the readers of trainers' files share. Such a file leaves the model, and more, to others."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from moeconf.config.catalog import ARCHITECTURE
from moeconf.config.plain import show
from moeconf.readers.models import find_model, read_model
from moeconf.readers.reading import File, Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import Place
from moeconf.rules.files import MISSPELT_SETTING
from moeconf.syntax.document import Path
from moeconf.syntax.interpolation import Resolver
from moeconf.syntax.limits import MOST_FINDINGS, Refusal

_OTHER_NAMES = {
    "num_experts": "num_moe_experts",
    "tensor_parallel_size": "tensor_model_parallel_size",
    "pipeline_parallel_size": "pipeline_model_parallel_size",
    "expert_parallel_size": "expert_model_parallel_size",
}


class Settings:
    """A trainer's file, read value by value, so that what has no bearing is never resolved."""

    def __init__(self, file: File) -> None:
        self.file, self.reading = file, Reading()
        self.reading.report_duplicates(file.document)
        self._resolver = Resolver(file.document.root, file.variable, file.document.location)
        self._guesses = 0

    def resolve(self, value: Any, path: Path, field: str) -> Any:
        """The value without its interpolations, or None once `field` is marked as unreadable."""
        try:
            return self._resolver.resolve(value, path)
        except Refusal as refusal:
            self.reading.refuse(refusal, field)
            return None

    def place(self, path: Path, field: str, value: Any) -> Place:
        spelling = None if path[-1] == field else as_override(".".join(map(str, path)), value)
        return Place(self.file.document.location(*path), spelling)

    def report_if_misspelt(self, key: Any, known: Collection[str], place: Place) -> bool:
        """A trainer has keys of its own, so only one very like a known name counts as a slip."""
        self._guesses += 1
        name = str(key)[:100]
        if self._guesses > 3 * MOST_FINDINGS:
            return False
        plain = name.lower().replace("-", "_")
        meant = _OTHER_NAMES.get(plain) or next(
            iter(get_close_matches(plain, known, 1, 0.92)), None
        )
        if meant is None or meant not in known or (meant in plain and len(plain) > len(meant) + 1):
            return False
        message = f"{show(name)} is no setting of Megatron's"
        self.reading.report(
            MISSPELT_SETTING, message, place.location, [name], f"Did you mean {meant}?"
        )
        if meant not in self.reading.values:
            self.reading.spoil(meant)
        return True


def find_architecture(reading: Reading, file: File, name: Any) -> Reading | None:
    """The model that --model gives, or else the folder or hub id `name`. A note says which."""
    if file.model is not None:
        return file.model
    if (path := find_model(file, name)) is None:
        if isinstance(name, str):
            where = "is no local folder, and is not in the Hugging Face cache"
            reading.notes.append(f"the model {name} {where}")
        return None
    try:
        model = read_model(path, file)
    except Refusal as refusal:  # the trainer may well support a model that we cannot map
        reading.notes.append(f"{path} was not used: {refusal.diagnostic.message}")
        return None
    reading.notes.append(f"the architecture was read from {path}")
    return model


def add_model(reading: Reading, file: File, name: Any) -> None:
    """Fill in the architecture of the model `name`, or leave it open."""
    if (model := find_architecture(reading, file, name)) is None:
        reading.leave_open(ARCHITECTURE)
    reading.fill_from(model)
    reading.leave_open(["moe_router_dtype"])
