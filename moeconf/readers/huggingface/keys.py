"""Typed access to the keys of a config.json, and the fields that are made from them."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from moeconf.config.catalog import declared
from moeconf.config.declare import MAX_LAYERS
from moeconf.config.typecheck import Mismatch, shape_of
from moeconf.diagnostics import Location
from moeconf.readers.huggingface.family import ModelFamily
from moeconf.readers.reading import File, Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import Place
from moeconf.rules.files import BAD_MODEL_KEY, NO_EQUIVALENT
from moeconf.syntax.document import Path
from moeconf.syntax.limits import Refusal

REQUIRED: Any = object()
_LANGUAGE_MODEL: tuple[Path, ...] = (
    ("thinker_config", "text_config"),
    ("text_config",),
    ("llm_config",),
    (),
)


class ModelKeys:
    """The language model's keys. A model with a vision part keeps them in `text_config`."""

    def __init__(self, file: File, family: ModelFamily, reading: Reading) -> None:
        self.document, self.overrides, self.release = file.document, file.overrides, file.release
        self.family, self.defaults = family, family.defaults
        self.reading, self.values = reading, reading.values
        self.dense = False
        """The file turns out to have no experts, though its family may."""
        self.sections: list[tuple[Path, dict[str, Any]]] = []
        for path in _LANGUAGE_MODEL:
            section: Any = self.document.root
            for key in path:
                section = section.get(key) if isinstance(section, dict) else None
            if isinstance(section, dict):
                self.sections.append((path, section))
                if path == ("llm_config",):  # a whole model, which takes no key from outside
                    break
        self._places: list[Place] = []

    def _count(self, field: str) -> int:
        """Patterns are built for an overridden count, so that a shorter model keeps its shape."""
        count = self.overrides.get(field, self.values.get(field))
        if count is not None and not (type(count) is int and 0 <= count <= MAX_LAYERS):
            count = self.values.get(field)
        return count or 0

    @property
    def layers(self) -> int:
        """0 where the count is unreadable."""
        return self._count("num_layers")

    @property
    def mtp_layers(self) -> int:
        return self._count("mtp_num_layers")

    @property
    def location(self) -> Location | None:
        """Of the key read last, or else of the model."""
        if self._places:
            return self._places[-1].location
        return self.document.location(*self.sections[0][0] or ("model_type",))

    def get(self, kind: Any, *names: str, default: Any = REQUIRED) -> Any:
        """The value under the first of `names` that the file has, checked against a type."""
        spellings = self.family.spellings.get(names[0], " ".join(names)).split()
        for prefix, section in self.sections:
            for name in filter(section.__contains__, spellings):
                return self.check(kind, section[name], (*prefix, name))
        value = self.defaults.get(names[0], default)
        if value is REQUIRED:
            location = self.document.location(*self.sections[0][0] or ("model_type",))
            raise Refusal(BAD_MODEL_KEY, f"the key {spellings[0]} is missing", location)
        return value

    def kinds(self, name: str, meanings: dict[str, Any]) -> list[Any] | None:
        """A list of kinds, if the file has it, with the kinds put in other terms."""
        kind: Any = list[Literal[tuple(meanings)]]  # type: ignore[misc]
        listed = self.get(kind | None, name, default=None)
        return None if listed is None else [meanings[entry] for entry in listed]

    def per_layer(self, name: str, **meanings: Any) -> list[Any] | None:
        listed = self.kinds(name, meanings)
        return listed and self.shortened(listed)

    def shortened(self, entries: list[Any] | None) -> list[Any]:
        """Without the entries of MTP layers, or of layers that an override removes."""
        entries, with_mtp = entries or [], self.layers + self.mtp_layers
        cut = self.layers and ("num_layers" in self.overrides or len(entries) == with_mtp)
        return entries[: self.layers] if cut else entries

    def check(self, kind: Any, value: Any, path: Path) -> Any:
        location = self.document.location(*path)
        self._places.append(Place(location, as_override(path[-1], value)))
        try:
            return shape_of(kind).check(value)
        except Mismatch as mismatch:
            message = f"{path[-1]}{mismatch.path} {mismatch.message}"
            raise Refusal(BAD_MODEL_KEY, message, location, mismatch.hint) from None

    @contextlib.contextmanager
    def making(self, *fields: str) -> Iterator[None]:
        """Fields that are set inside point to the first key read there, or fail with it."""
        self._places = []
        try:
            yield
        except Refusal as refusal:
            for field in fields:
                self.reading.refuse(refusal, field)

    def set(self, field: str, value: Any) -> None:
        place = next(iter(self._places), None)
        if place and (place.spelling or "").startswith(f"{field}:"):
            place = Place(place.location)
        self.reading.set(field, value, place)

    def copy(self, field: str, kind: Any, *names: str, default: Any = REQUIRED) -> None:
        with self.making(field):
            self.set(field, self.get(kind, *names, default=default))

    def has_default(self, name: str) -> bool:
        """Whether the family reads this key at all."""
        return name in self.defaults

    def cannot_express(self, what: str, whose: str = "Megatron's") -> None:
        self.reading.report(NO_EQUIVALENT, f"{whose} config cannot express {what}", self.location)

    def refine(self, **details: Any) -> None:
        """Set fields that older releases lack, and can build much the same model without."""
        for field, value in details.items():
            self.reading.set(field, value, Place(None, by_default=True))
        minor = self.release.minor
        if lost := [
            as_override(field, value)
            for field, value in details.items()
            if minor not in declared(field).span and value != declared(field).default
        ]:
            self.cannot_express(" and ".join(lost), f"Megatron {minor}'s")
