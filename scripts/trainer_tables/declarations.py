"""Rows for the attributes of a dataclass, a TypedDict or a pydantic model.

A row has `types`, and where they apply `choices`, `default` and `required`. A type is one of
JSON's, "any", or the name of a class.
"""

import collections.abc
import dataclasses
import enum
import types
import typing
from collections.abc import Iterator
from typing import Any

import typing_extensions

Row = dict[str, Any]

_WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired)
_CONTAINERS = (list, tuple, set, collections.abc.Sequence, dict)
_UNIONS = (typing.Union, types.UnionType)


def rows_of(cls: type) -> dict[str, Row]:
    rows = {}
    for name, annotation, default, is_required in _attributes(cls):
        row: Row = {"types": list(dict.fromkeys(map(_type_name, alternatives(annotation))))}
        if choices := _choices(annotation):
            row["choices"] = choices
        if is_required:
            row["required"] = True
        elif is_plain(default := plain(default)):
            row["default"] = default
        rows[name] = row
    return rows


def annotations_of(cls: type) -> dict[str, Any]:
    return {name: annotation for name, annotation, _, _ in _attributes(cls)}


def has_rows(cls: Any) -> bool:
    if not isinstance(cls, type):
        return False
    return dataclasses.is_dataclass(cls) or typing_extensions.is_typeddict(cls) or _is_model(cls)


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, or else the type alone."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in _WRAPPERS:
        return alternatives(arguments[0])
    if origin in _UNIONS:
        return [member for argument in arguments for member in alternatives(argument)]
    return [annotation]


def entry_classes(annotation: Any) -> list[type]:
    """The classes with rows that a list or a dict of this type holds."""
    classes: list[type] = []
    for member in alternatives(annotation):
        if typing.get_origin(member) in _CONTAINERS and typing.get_args(member):
            classes += filter(has_rows, alternatives(typing.get_args(member)[-1]))
    return classes


def plain(value: Any) -> Any:
    """A value as a config file would give it, where it can."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str) else value.name
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    return value


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _is_model(cls: type) -> bool:
    return any(base.__name__ == "BaseModel" for base in cls.__mro__)


def _attributes(cls: Any) -> Iterator[tuple[str, Any, Any, bool]]:
    """Each attribute's name, annotation and default, and whether it must be given."""
    missing = dataclasses.MISSING
    if typing_extensions.is_typeddict(cls):
        for name, annotation in typing.get_type_hints(cls, include_extras=True).items():
            is_optional = typing.get_origin(annotation) is typing.NotRequired
            yield name, annotation, missing, name in cls.__required_keys__ and not is_optional
    elif _is_model(cls):
        for name, field in cls.model_fields.items():
            default = field.get_default(call_default_factory=True)
            yield field.alias or name, field.annotation, default, field.is_required()
    else:
        for field in dataclasses.fields(cls):
            if field.init and not field.name.startswith("_"):
                factory = field.default_factory
                default = field.default if factory is missing else factory()
                yield field.name, _evaluated(cls, field), default, default is missing


def _evaluated(cls: type, field: "dataclasses.Field[Any]") -> Any:
    """A field's type. One that names a class which is imported only for type checkers is any."""
    owner = next(
        base for base in cls.__mro__ if field.name in vars(base).get("__annotations__", ())
    )
    holder = type(
        "Holder", (), {"__annotations__": {"": field.type}, "__module__": owner.__module__}
    )
    try:
        return typing.get_type_hints(holder)[""]
    except (NameError, TypeError):
        return Any


def _choices(annotation: Any) -> list[Any]:
    choices: list[Any] = []
    for member in alternatives(annotation):
        if typing.get_origin(member) is typing.Literal:
            choices += map(plain, typing.get_args(member))
        elif isinstance(member, enum.EnumType):
            choices += map(plain, member)
    return choices


def _type_name(annotation: Any) -> str:
    origin = typing.get_origin(annotation)
    if origin is typing.Literal or isinstance(annotation, enum.EnumType):
        return "choice"
    if origin in _CONTAINERS:
        container = "dict" if origin is dict else "list"
        entries = entry_classes(annotation)
        return f"{container}[{'|'.join(map(_type_name, entries))}]" if entries else container
    if annotation is types.NoneType:
        return "null"
    if annotation in (bool, int, float, str, list, dict) or has_rows(annotation):
        return str(annotation.__name__)
    return "any"
