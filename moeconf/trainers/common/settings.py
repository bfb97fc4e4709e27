"""What the readers of trainers' files share. Such a file leaves the model, and more, to others."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

from moeconf.config.catalog import ARCHITECTURE
from moeconf.config.plain import shorten, show
from moeconf.readers.hub import NotDownloaded
from moeconf.readers.models import (
    find_config,
    mapped_model,
    match_by_name,
    read_config_file,
    why_not_found,
)
from moeconf.readers.reading import File, ModelSource, Reading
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
_MOST_GUESSES = 3 * MOST_FINDINGS
_LEAST_LIKENESS = 0.92


class Settings:
    """A trainer's file, read value by value, so that what has no bearing is never resolved."""

    def __init__(self, file: File) -> None:
        self.file, self.reading = file, Reading()
        self.reading.may_be_patched = True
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
        if self._guesses > _MOST_GUESSES:
            return False
        name = shorten(str(key))
        meant = meant_by(name, known)
        if meant is None:
            return False
        message = f"{show(name)} is no setting that is read here"
        hint = f"Did you mean {meant}?"
        self.reading.report(MISSPELT_SETTING, message, place.location, [name], hint)
        if meant not in self.reading.values:
            self.reading.spoil(meant)
        return True


def meant_by(name: str, known: Collection[str]) -> str | None:
    plain = name.lower().replace("-", "_")
    if plain in _OTHER_NAMES:
        return _OTHER_NAMES[plain] if _OTHER_NAMES[plain] in known else None
    for match in get_close_matches(plain, known, n=1, cutoff=_LEAST_LIKENESS):
        # A known name with a word added, such as ref_NAME, is a key of the trainer's own.
        has_an_affix = match in plain and len(plain) > len(match) + 1
        if not has_an_affix:
            return match
    return None


def first_few(names: Sequence[str], most: int) -> str:
    """For a note, which need not list them all."""
    listed = ", ".join(names[:most])
    return f"{listed}, ..." if len(names) > most else listed


def find_architecture(reading: Reading, file: File, name: Any) -> Reading | None:
    """The model that --model gives, or else the folder or hub id `name`. A note says which.

    A real config.json wins over the catalogue, even where --model names an entry of that.
    """
    model = file.model
    if isinstance(name, str) and (model is None or _is_from_the_catalogue(model)):
        model = _model_named(name, reading, file)
    if model is not None:
        reading.model = model.model
    elif isinstance(name, str):
        reading.model = ModelSource(name)
    return model


def _is_from_the_catalogue(model: Reading) -> bool:
    return model.model is not None and model.model.matched_by_name


def _model_named(name: str, reading: Reading, file: File) -> Reading | None:
    try:
        path = find_config(file, name)
    except NotDownloaded as refusal:
        reading.notes.append(refusal.diagnostic.message)
        path = None
    if path is None:
        model = file.model or match_by_name(name, file)
        if model is None:
            reading.notes.append(why_not_found(name, file))
        return model
    try:
        model = read_config_file(name, path, file)
    except Refusal as refusal:  # the trainer may well support a model that we cannot map
        reading.notes.append(f"{path} was not used: {refusal.diagnostic.message}")
        return file.model
    instead = ", which wins over the name in --model" if file.model else ""
    reading.notes.append(f"the architecture was read from {path}{instead}")
    return model


def has_a_known_name(partly_known: str, file: File) -> bool:
    """Whether a path such as `$MODELS/Qwen3-8B` ends in a name that stands for a model."""
    from moeconf.readers.catalogue import look_up

    if partly_known and mapped_model(partly_known, file):
        return True
    return "/" in partly_known and look_up(partly_known) is not None


def add_model(reading: Reading, file: File, name: Any) -> None:
    """Fill in the architecture of the model `name`, or leave it open."""
    if (model := find_architecture(reading, file, name)) is None:
        reading.leave_open(ARCHITECTURE)
    reading.fill_from(model)
    reading.leave_open(["moe_router_dtype"])
