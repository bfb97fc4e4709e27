"""The vocabulary in which fields are declared.

A field is an annotated attribute of a `topic` class, with a docstring below it. Its choices are a
`Literal`; everything else about it is a marker inside `Annotated`.
"""

import dataclasses
import enum
import importlib
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, dataclass_transform

from moeconf.config.versions import Minor

T = TypeVar("T")

MAX_LAYERS = 100_000
"""The most layers, and the most entries of a per-layer pattern, that a config may have."""


@dataclass_transform(kw_only_default=True, field_specifiers=(dataclasses.field,))
def topic(cls: type[T]) -> type[T]:
    """Make a keyword-only dataclass without generated methods.

    `SelfChecking` supplies those once; generating them for each class doubles start-up time.
    """
    dataclasses.dataclass(kw_only=True, init=False, repr=False, eq=False)(cls)
    # OmegaConf reads the annotations and refuses these. The type check reads the fields.
    for name, annotation in cls.__annotations__.items():
        if _holds_objects(annotation):
            cls.__annotations__[name] = Any
    return cls


def _holds_objects(annotation: Any) -> bool:
    parts = getattr(annotation, "__args__", ())
    return annotation is object or ... in parts or any(map(_holds_objects, parts))


class Range(NamedTuple):
    """Bounds of a number."""

    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None


class Deprecated(NamedTuple):
    """Marks a field that Megatron is phasing out."""

    advice: str
    since: Minor | None = None


class Since(NamedTuple):
    """Marks a field that earlier releases lack. There it reads as its default, which is "off"."""

    since: Minor


class Until(NamedTuple):
    """Marks a field that later releases lack."""

    until: Minor
    # typing reuses an `Annotated` whose markers are equal, as two tuples of one release would be.
    since: None = None


class Default(NamedTuple):
    """The default in some releases, where it is not the declared one."""

    value: Any
    since: Minor | None = None
    until: Minor | None = None


class Only(NamedTuple):
    """Marks choices, or null, that only some releases take."""

    choices: tuple[Any, ...]
    since: Minor | None = None
    until: Minor | None = None
    formerly: Any = None
    """What the other releases call the first of them."""


class Formerly(NamedTuple):
    """The field's earlier name, or the names of those that it replaces, joined by spaces."""

    names: str


class Version:
    """Marks text that names a release of a package."""


class Required:
    """Marks a field whose default is a placeholder that no model can have."""


class Expression:
    """Marks a list that may also be written as a pattern expression, `([0]*3+[1]*58)`."""


class Extension:
    """Marks a field that moeconf adds to Megatron's."""


class JobSetting:
    """Marks an extension that says how the job is run, and that a file need not state."""


class Architecture:
    """Marks a field that defines the model. A config.json supplies it, and fixes leave it alone."""


class Affects(enum.Enum):
    """Marks a field that is more than a way to run the job. `--fix` leaves those to the user."""

    MODEL = enum.auto()
    """The model, its loss or its optimizer. An `Architecture` field needs no such mark."""
    BATCH = enum.auto()
    PRECISION = enum.auto()
    LAYOUT = enum.auto()
    """Which rank holds which tensor, and in what shape or order. A checkpoint may depend on it."""
    STATE = enum.auto()
    """Whether a checkpoint's contents are loaded or saved."""


PositiveInt = Annotated[int, Range(ge=1)]
NonNegativeInt = Annotated[int, Range(ge=0)]
PositiveFloat = Annotated[float, Range(gt=0)]
NonNegativeFloat = Annotated[float, Range(ge=0)]
Fraction = Annotated[float, Range(ge=0, le=1)]
PositiveFraction = Annotated[float, Range(gt=0, le=1)]

DType = Literal["float32", "bfloat16", "float16"]
ActivationName = Literal["gelu", "silu", "relu", "squared_relu", "quick_gelu"]
Hook = Callable[..., Any]


def declarations(kind: type[T], package: str, modules: str) -> list[T]:
    """What these modules declare, alone or in tables, in the order of the modules and of their
    source."""
    found: list[Any] = []
    for module in modules.split():
        for value in vars(importlib.import_module(f"{package}.{module}")).values():
            found += value if type(value) is list else [value]
    return [value for value in found if isinstance(value, kind)]
