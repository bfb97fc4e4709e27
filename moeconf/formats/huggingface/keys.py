"""Typed access to the keys of a config.json, and the fields that are made from them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from moeconf.config.typecheck import Mismatch, shape_of
from moeconf.formats.document import Document, Path
from moeconf.formats.huggingface.families import COMMON_DEFAULTS, Family
from moeconf.formats.limits import Refusal
from moeconf.formats.reading import Place, Reading
from moeconf.formats.spelling import as_override
from moeconf.rules.files import BAD_MODEL_KEY, NO_EQUIVALENT

REQUIRED: Any = object()


class Keys:
    """The language model's keys. A model with a vision part keeps them in `text_config`."""

    def __init__(self, document: Document, family: Family, reading: Reading) -> None:
        self.document, self.family, self.reading = document, family, reading
        self.defaults = COMMON_DEFAULTS | family.defaults
        self.sections: list[tuple[Path, dict[str, Any]]] = [((), document.root)]
        if isinstance(text := document.root.get("text_config"), dict):
            self.sections.insert(0, (("text_config",), text))
        self._places: list[Place] = []

    def get(self, kind: Any, *names: str, default: Any = REQUIRED) -> Any:
        """The value under the first of `names` that the file has, checked against a type."""
        for prefix, section in self.sections:
            for name in filter(section.__contains__, names):
                return self.check(kind, section[name], (*prefix, name))
        value = self.defaults.get(names[0], default)
        if value is REQUIRED:
            location = self.document.location(*self.sections[0][0] or ("model_type",))
            raise Refusal(BAD_MODEL_KEY, f"the key {names[0]} is missing", location)
        return value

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

    def cannot_express(self, what: str) -> None:
        location = self._places[-1].location if self._places else None
        self.reading.report(NO_EQUIVALENT, f"Megatron's config cannot express {what}", location)
