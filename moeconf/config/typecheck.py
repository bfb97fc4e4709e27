"""Check and coerce one value against a field's annotation.

`shape_of` turns an annotation into a small tree, which the schema and the docs read too.
"""

import collections.abc
import contextlib
import dataclasses
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from moeconf.config.declare import MAX_LAYERS, Expression, Range, Version
from moeconf.config.patterns import PatternError, parse_pattern
from moeconf.config.plain import plain, show
from moeconf.config.suggestions import suggest
from moeconf.config.versions import MINORS, version_text

NUMERIC_TEXT = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
VERSION_TEXT = r"v?[0-9]{1,9}(\.[0-9]{1,9})+([-+._a-zA-Z][-+.\w]*)?"
_LARGEST = 2**63


class Mismatch(Exception):
    """A value does not fit. The message reads on from the field's name."""

    def __init__(
        self,
        kind: Literal["type", "choice", "range", "pattern", "interpolation"],
        message: str,
        *,
        hint: str | None = None,
        meant: Any = None,
    ) -> None:
        self.kind, self.message, self.hint, self.meant = kind, message, hint, meant
        self.path = ""
        """Where inside a list or mapping the fault lies, such as `[2]`."""


class Shape(ABC):
    """The values that an annotation admits."""

    @abstractmethod
    def describe(self) -> str:
        """A noun phrase for the values."""

    @abstractmethod
    def coerce(self, value: Any) -> Any:
        """The canonical form of a plain value, sharing no list with it, or raise `Mismatch`."""

    def check(self, value: Any) -> Any:
        try:
            value = plain(value)
        except Exception as error:  # an OmegaConf container resolves itself, and that may fail
            cause = str(error).partition("\n")[0]
            raise Mismatch("type", f"cannot be read: {cause}") from None
        if isinstance(value, str) and "${" in value:
            raise Mismatch("interpolation", f"is {show(value)}")
        return self.coerce(value)

    def check_part(self, value: Any, path: str) -> Any:
        try:
            return self.check(value)
        except Mismatch as mismatch:
            mismatch.path = path + mismatch.path
            raise

    def refusal(self, value: Any) -> str:
        return f"must be {self.describe()}, not {show(value)}"


class Anything(Shape):
    def describe(self) -> str:
        return "any object"

    def check(self, value: Any) -> Any:
        return value

    def coerce(self, value: Any) -> Any:
        return value


class Instance(Shape):
    """Text, null or a callable: nothing to coerce."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def describe(self) -> str:
        return {str: "text", NoneType: "null"}.get(self.kind, "a callable")

    def coerce(self, value: Any) -> Any:
        if not isinstance(value, self.kind):
            raise Mismatch("type", self.refusal(value))
        return value


class VersionText(Shape):
    def describe(self) -> str:
        return f"a version, such as {MINORS[-1]}"

    def coerce(self, value: Any) -> str:
        if type(value) not in (str, float) or not re.fullmatch(VERSION_TEXT, version_text(value)):
            raise Mismatch("type", self.refusal(value))
        return version_text(value)


class Boolean(Shape):
    def describe(self) -> str:
        return "true or false"

    def coerce(self, value: Any) -> bool:
        if isinstance(value, bool):
            return value
        mismatch = Mismatch("type", self.refusal(value))
        if isinstance(value, str) and value.lower() in ("true", "yes", "on", "false", "no", "off"):
            mismatch.meant = value.lower() in ("true", "yes", "on")
            mismatch.hint = "Remove the quotes: Megatron would take any text as true."
        raise mismatch


class Number(Shape):
    def __init__(self, whole: bool, bounds: Range) -> None:
        self.whole, self.bounds = whole, bounds

    def describe(self) -> str:
        words = ("at least", "above", "at most", "below")
        limits = [f"{w} {b:,}" for w, b in zip(words, self.bounds, strict=True) if b is not None]
        noun = "a whole number" if self.whole else "a number"
        return f"{noun} ({' and '.join(limits)})" if limits else noun

    def coerce(self, value: Any) -> int | float:
        number = value
        if type(value) is str and len(value) < 100 and re.fullmatch(NUMERIC_TEXT, value):
            number = int(value) if value.lstrip("+-").isdigit() else float(value)
        if isinstance(number, bool) or not isinstance(number, (int, float)):
            raise Mismatch("type", self.refusal(value))
        if isinstance(number, float) and not math.isfinite(number):
            raise Mismatch("range", f"must be finite, not {show(value)}")
        if (self.whole or isinstance(number, int)) and abs(number) >= _LARGEST:
            raise Mismatch("range", f"must fit in 64 bits, but is {show(value)}")
        if self.whole and number != int(number):
            raise Mismatch("type", self.refusal(value))
        ge, gt, le, lt = self.bounds
        if not (
            (ge is None or number >= ge)
            and (gt is None or number > gt)
            and (le is None or number <= le)
            and (lt is None or number < lt)
        ):
            raise Mismatch("range", self.refusal(value))
        return int(number) if self.whole else float(number)


class Choice(Shape):
    def __init__(self, choices: tuple[Any, ...]) -> None:
        self.choices = choices

    def describe(self) -> str:
        listed = ", ".join(c if isinstance(c, str) else show(c) for c in self.choices)
        return f"one of {listed}" if len(self.choices) > 1 else listed

    def coerce(self, value: Any) -> Any:
        if isinstance(value, (list, dict)):
            raise Mismatch("type", self.refusal(value))
        for choice in self.choices:
            if type(value) is type(choice) and value == choice:
                return choice
            if type(choice) is int and isinstance(value, str) and value == str(choice):
                return choice
        mismatch = Mismatch("choice", self.refusal(value))
        names = [choice for choice in self.choices if isinstance(choice, str)]
        if isinstance(value, str) and (meant := suggest(value, names)):
            mismatch.meant, mismatch.hint = meant, f"Did you mean {meant}?"
        raise mismatch


class ListOf(Shape):
    def __init__(self, item: Shape, expression: bool) -> None:
        self.item, self.expression = item, expression

    def describe(self) -> str:
        return f"a list, each entry {self.item.describe()}"

    def coerce(self, value: Any) -> list[Any]:
        if self.expression and isinstance(value, str) and "[" in value:
            try:
                value = parse_pattern(value)
            except PatternError as error:
                raise Mismatch(
                    "pattern", f"is {show(value)}, which is no pattern: {error}"
                ) from None
        if not isinstance(value, list):
            raise self._no_list(value)
        if len(value) > MAX_LAYERS:
            raise Mismatch("range", f"has {len(value):,} entries; the limit is {MAX_LAYERS:,}")
        # Patterns are long, and whole numbers are within bounds if their extremes are.
        if set(map(type, value)) == {int} and isinstance(self.item, Number) and self.item.whole:
            with contextlib.suppress(Mismatch):
                self.item.coerce(min(value))
                self.item.coerce(max(value))
                return list(value)
        return [self.item.check_part(entry, f"[{index}]") for index, entry in enumerate(value)]

    def _no_list(self, value: Any) -> Mismatch:
        """Command lines and trainers take a list as words, or one entry alone."""
        mismatch = Mismatch("type", self.refusal(value))
        if isinstance(value, str) and len(value) < 200:
            words = re.findall(r"[^\s,\[\]]+", value)
            with contextlib.suppress(Mismatch):
                mismatch.meant = [self.item.coerce(word) for word in words]
                mismatch.hint = f"Write it as a list: [{', '.join(words)}]."
        return mismatch


class TupleOf(Shape):
    def __init__(self, items: list[Shape]) -> None:
        self.items = items

    def describe(self) -> str:
        return f"a list of {len(self.items)}, each entry {self.items[0].describe()}"

    def coerce(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list) or len(value) != len(self.items):
            raise Mismatch("type", self.refusal(value))
        return tuple(item.check_part(value[i], f"[{i}]") for i, item in enumerate(self.items))


class MappingOf(Shape):
    def __init__(self, key: Shape, item: Shape) -> None:
        self.key, self.item = key, item

    def describe(self) -> str:
        return f"a mapping from {self.key.describe()} to {self.item.describe()}"

    def coerce(self, value: Any) -> dict[Any, Any]:
        if not isinstance(value, dict):
            raise Mismatch("type", self.refusal(value))
        return {
            self.key.check_part(key, "'s keys"): self.item.check_part(entry, f"[{show(key)}]")
            for key, entry in value.items()
        }


class Record(Shape):
    """A nested dataclass, given as a mapping or as any dataclass with the same fields."""

    def __init__(self, cls: type[Any]) -> None:
        self.cls = cls
        fields = dataclasses.fields(cls)
        self.items = {field.name: shape_of(field.type) for field in fields}
        self.required = [field.name for field in fields if field.default is dataclasses.MISSING]

    def describe(self) -> str:
        return f"a mapping with the keys {', '.join(self.items)}"

    def coerce(self, value: Any) -> Any:
        # Another callable does something else, even if its fields are the same.
        if type(value) is self.cls or (dataclasses.is_dataclass(value) and not callable(value)):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if not isinstance(value, dict):
            raise Mismatch("type", self.refusal(value))
        keys = Choice(tuple(self.items))
        named = {keys.check_part(key, "'s keys"): entry for key, entry in value.items()}
        checked = {key: self.items[key].check_part(named[key], f".{key}") for key in named}
        if missing := [name for name in self.required if name not in checked]:
            raise Mismatch("range", f"lacks the key {missing[0]}")
        return self.cls(**checked)


class AnyOf(Shape):
    def __init__(self, options: list[Shape]) -> None:
        self.options = options
        self.nullable = any(getattr(option, "kind", None) is NoneType for option in options)
        self._lists_first = sorted(options, key=lambda option: not isinstance(option, ListOf))

    def describe(self) -> str:
        return ", or ".join(option.describe() for option in self.options)

    def coerce(self, value: Any) -> Any:
        if value is None and self.nullable:
            return None
        mismatches = []
        listed = isinstance(value, list) or (isinstance(value, str) and "[" in value)
        for option in self._lists_first if listed else self.options:
            try:
                return option.coerce(value)
            except Mismatch as mismatch:
                mismatches.append(mismatch)
        # The option that got furthest says best what is wrong.
        closest = max(mismatches, key=lambda m: (bool(m.path), m.kind != "type", bool(m.hint)))
        # A list of choices alone would hide that a number is welcome too.
        takes_numbers = any(isinstance(option, Number) for option in self.options)
        if not closest.path and (
            closest.kind == "type" or (closest.kind == "choice" and takes_numbers)
        ):
            closest.message = self.refusal(value)
        raise closest


def admits(shape: Shape, value: Any) -> bool:
    try:
        shape.check(value)
    except Mismatch:
        return False
    return True


def shape_of(annotation: Any, markers: tuple[Any, ...] = (), lacking: Sequence[Any] = ()) -> Shape:
    """Build the shape of an annotation, less the choices that are `lacking`.

    Markers reach through unions to their members.
    """
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return shape_of(args[0], args[1:] + markers, lacking)
    if origin in (Union, UnionType):
        kept = (option for option in args if option is not NoneType or None not in lacking)
        return AnyOf([shape_of(option, markers, lacking) for option in kept])
    if origin is Literal:
        return Choice(tuple(choice for choice in args if choice not in lacking))
    if origin is str and Version in markers:
        return VersionText()
    if origin is bool:
        return Boolean()
    if origin in (int, float):
        return Number(origin is int, next((m for m in markers if isinstance(m, Range)), Range()))
    if origin in (str, NoneType, collections.abc.Callable):
        return Instance(origin)
    if origin is list:
        return ListOf(shape_of(args[0], (), lacking), expression=Expression in markers)
    if origin is tuple:
        return TupleOf([shape_of(item) for item in args])
    if origin is dict:
        return MappingOf(shape_of(args[0]), shape_of(args[1]))
    if origin in (object, Any):
        return Anything()
    return Record(annotation)
