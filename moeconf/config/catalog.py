"""The declared fields of a config class, in the form that checks, schema and docs read."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

from moeconf.config.declare import Architecture, Deprecated, Extension, JobSetting, Required
from moeconf.config.fields import MLAFields, ModelParallelFields, TransformerFields
from moeconf.config.typecheck import Shape, shape_of

_DECLARED = [
    (field, owner)
    for owner in (ModelParallelFields, TransformerFields, MLAFields)
    for field in dataclasses.fields(owner)
]
OWNERS: dict[str, type] = {field.name: owner for field, owner in _DECLARED}
"""The name of every field, with the group of fields that declares it."""


def marked(marker: type) -> frozenset[str]:
    return frozenset(f.name for f, _ in _DECLARED if marker in getattr(f.type, "__metadata__", ()))


ARCHITECTURE, JOB_SETTINGS = marked(Architecture), marked(JobSetting)


class Field:
    """One declared field. Whatever costs time is worked out on first use."""

    def __init__(self, owner: type, declared: "dataclasses.Field[Any]") -> None:
        self.owner, self.name, self.annotation = owner, declared.name, declared.type
        factory = declared.default_factory
        self.default = declared.default if factory is dataclasses.MISSING else factory()
        self.markers: tuple[Any, ...] = getattr(self.annotation, "__metadata__", ())
        self._default_is_valid = Required not in self.markers and factory is dataclasses.MISSING

    @functools.cached_property
    def shape(self) -> Shape:
        return shape_of(self.annotation)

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
    def deprecated(self) -> str | None:
        """What to use in its place."""
        return next((m.advice for m in self.markers if isinstance(m, Deprecated)), None)

    @property
    def doc(self) -> str:
        """The docstring below the field. Reads source, so it is for schema, docs and help only."""
        docs = (_docstrings(base).get(self.name) for base in _own_classes(self.owner))
        return next(filter(None, docs), "")


class Catalog:
    """The fields that moeconf declares for a class, without those of a user's subclass."""

    def __init__(self, cls: type) -> None:
        builtin = _own_classes(cls)[0]
        self.fields = {f.name: Field(builtin, f) for f in dataclasses.fields(builtin)}
        self.defaults = {name: field.default for name, field in self.fields.items()}
        self.required = [name for name, field in self.fields.items() if field.required]
        self._mutable = [n for n, v in self.defaults.items() if isinstance(v, list | dict)]

    def fresh_defaults(self) -> dict[str, Any]:
        return self.defaults | {name: copy.copy(self.defaults[name]) for name in self._mutable}


catalog_of: Callable[[type], Catalog] = functools.cache(Catalog)


def declared(name: str) -> Field:
    """A field of any config class, by its name."""
    return catalog_of(OWNERS[name]).fields[name]


def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.startswith("moeconf.")]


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
