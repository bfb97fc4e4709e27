"""The declared fields of a config class, in the form that checks, schema and docs read."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from moeconf.config.declare import (
    Affects,
    Architecture,
    Default,
    Deprecated,
    Extension,
    Formerly,
    JobSetting,
    Only,
    Required,
    Since,
    Until,
)
from moeconf.config.fields import MLAFields, ModelParallelFields, TransformerFields
from moeconf.config.typecheck import Shape, shape_of
from moeconf.config.versions import Minor, Span, minor_of

Marker = TypeVar("Marker")
_TOPICS = "moeconf.config.fields"

_DECLARED = [
    (field, owner)
    for owner in (ModelParallelFields, TransformerFields, MLAFields)
    for field in dataclasses.fields(owner)
]
OWNERS: dict[str, type] = {field.name: owner for field, owner in _DECLARED}
"""The name of every field, with the group of fields that declares it."""


def marked(*markers: type) -> frozenset[str]:
    return frozenset(
        field.name
        for field, _ in _DECLARED
        for marker in getattr(field.type, "__metadata__", ())
        if marker in markers or type(marker) in markers
    )


ARCHITECTURE, JOB_SETTINGS = marked(Architecture), marked(JobSetting)
_VARYING, _RENAMED = marked(Default, Deprecated, Only), marked(Formerly)


class Field:
    """One declared field. Whatever costs time is worked out on first use."""

    def __init__(self, owner: type, declared: "dataclasses.Field[Any]") -> None:
        self.owner, self.name, self.annotation = owner, declared.name, declared.type
        factory = declared.default_factory
        self.default = declared.default if factory is dataclasses.MISSING else factory()
        self.markers: tuple[Any, ...] = getattr(self.annotation, "__metadata__", ())
        self._default_is_valid = Required not in self.markers and factory is dataclasses.MISSING
        self._lacking: list[Any] = []

    def all_of(self, kind: type[Marker]) -> list[Marker]:
        return [marker for marker in self.markers if type(marker) is kind]

    @functools.cached_property
    def span(self) -> Span:
        """The releases that have the field."""
        since = next((marker.since for marker in self.all_of(Since)), None)
        return Span(since, next((marker.until for marker in self.all_of(Until)), None))

    @property
    def former_names(self) -> list[str]:
        return [name for marker in self.all_of(Formerly) for name in marker.names.split()]

    def in_release(self, minor: Minor) -> "Field":
        """The field with that release's default and choices."""
        field = copy.copy(self)
        vars(field).pop("shape", None)
        for default in self.all_of(Default):
            if minor in Span(default.since, default.until):
                field.default = default.value
        later = [marker for marker in self.all_of(Deprecated) if minor not in Span(marker.since)]
        field.markers = tuple(marker for marker in self.markers if marker not in later)
        lacking = (only for only in self.all_of(Only) if minor not in Span(only.since, only.until))
        field._lacking = [choice for only in lacking for choice in only.choices]
        return field

    def exists(self, value: Any, minor: Minor) -> bool:
        """Whether a release has the field, and the choices in `value`."""
        lacking = self.in_release(minor)._lacking
        chosen = value if isinstance(value, list) else [value]
        return minor in self.span and not any(choice in lacking for choice in chosen)

    @functools.cached_property
    def shape(self) -> Shape:
        return shape_of(self.annotation, lacking=self._lacking)

    def check(self, value: Any) -> Any:
        """The canonical form of `value`, or raise `Mismatch`."""
        # Most of a resolved config is defaults, and those need no shape.
        if value is self.default and self._default_is_valid:
            return value
        return self.shape.check(value)

    @property
    def required(self) -> bool:
        return Required in self.markers

    @property
    def extension(self) -> bool:
        return Extension in self.markers or JobSetting in self.markers

    @property
    def affects(self) -> list[Affects]:
        return [Affects.MODEL] if Architecture in self.markers else self.all_of(Affects)

    @property
    def deprecated(self) -> str | None:
        """What to use in its place."""
        return next((marker.advice for marker in self.all_of(Deprecated)), None)

    @property
    def doc(self) -> str:
        """The docstring below the field. Reads source, so it is for schema, docs and help only."""
        topics = (base for base in self.owner.__mro__ if base.__module__.startswith(_TOPICS))
        docs = (_docstrings(topic).get(self.name) for topic in topics)
        return next(filter(None, docs), "")


class Catalog:
    """The fields of a class, in one release or in any."""

    def __init__(self, fields: dict[str, Field], lacking: dict[str, Any]) -> None:
        self.lacking = lacking
        """The fields of other releases, each with the value that stands for "off"."""
        self.fields = {name: field for name, field in fields.items() if name not in lacking}
        self.defaults = {name: field.default for name, field in fields.items()}
        self.required = [name for name, field in fields.items() if field.required]
        self._mutable = [n for n, v in self.defaults.items() if isinstance(v, list | dict)]

    def fresh_defaults(self) -> dict[str, Any]:
        return self.defaults | {name: copy.copy(self.defaults[name]) for name in self._mutable}


def _catalog_of(cls: type, minor: Minor | None = None) -> Catalog:
    if minor is None:
        builtin = builtin_class(cls)
        return Catalog({f.name: Field(builtin, f) for f in dataclasses.fields(builtin)}, {})
    fields, lacking = dict(catalog_of(cls).fields), off_values(minor)
    for name in _VARYING.intersection(fields).difference(lacking):
        fields[name] = fields[name].in_release(minor)
    return Catalog(fields, {name: off for name, off in lacking.items() if name in fields})


catalog_of: Callable[..., Catalog] = functools.cache(_catalog_of)
"""The fields that moeconf declares for a class, without those of a user's subclass: all of them,
or those of one release."""


@functools.cache
def off_values(minor: Minor) -> dict[str, Any]:
    """The fields that a release lacks, and what they read as."""
    return {
        field.name: field.default if field.default is not dataclasses.MISSING else []
        for field, _ in _DECLARED
        for marker in getattr(field.type, "__metadata__", ())
        if (type(marker) is Since and minor < marker.since)
        or (type(marker) is Until and minor > marker.until)
    }


def completed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Resolved values, with what their plain form leaves out."""
    version = values.get("megatron_version")
    return {"megatron_version": version, **off_values(minor_of(version)), **values}


def other_names(name: str) -> list[str]:
    """What other releases call a field."""
    newer = (other for other in _RENAMED if name in declared(other).former_names)
    return declared(name).former_names or list(newer)


def declared(name: str) -> Field:
    """A field of any config class, by its name."""
    return catalog_of(OWNERS[name]).fields[name]


def builtin_class(cls: type) -> type:
    """The class itself, or for a user's subclass the class of moeconf's that it extends."""
    return next(base for base in cls.__mro__ if base.__module__.partition(".")[0] == "moeconf")


@functools.cache
def _docstrings(cls: type) -> dict[str, str]:
    import ast
    import inspect

    definition = ast.parse(inspect.getsource(cls)).body[0]
    assert isinstance(definition, ast.ClassDef)
    docs = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(str(text))):
                docs[name] = inspect.cleandoc(text)
    return docs
