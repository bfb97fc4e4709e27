"""The flags and keys that a job may set, for an editor to describe and complete."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from moeconf.readers.values import FIELDS
from moeconf.trainers.common.declared import Declared


class Term(NamedTuple):
    """One flag or key."""

    types: Sequence[str] = ()
    """As the tables name them. A flag that takes no value has "switch"."""
    default: Any = ...
    """`...` where none is known."""
    choices: Sequence[Any] = ()
    field: str | None = None
    """The field that it sets."""
    takes_several: bool = False
    is_required: bool = False
    meaning: str = ""


class Vocabulary(NamedTuple):
    flags: Mapping[str, Term] = {}
    """By their names with the dashes."""
    keys: Mapping[str, Term] = {}
    """By their dotted paths."""
    version: str | None = None
    """The trainer's release, if they are not those of the newest that moeconf knows."""
    megatron_defaults: Mapping[str, Any] | None = None
    """For a trainer that takes Megatron's flags too: the defaults that it changes."""


def term_of_option(option: Declared, field: str | None = None) -> Term:
    if option.kind is None:
        return Term(["switch"], field=field)
    return Term(
        [option.kind],
        ... if option.required else option.default,
        option.choices or (),
        field,
        takes_several=option.nargs not in (None, "?", 1),
        is_required=bool(option.required),
    )


def term_of_row(row: Mapping[str, Any], field: str | None = None) -> Term:
    """For a table that was made from a trainer's dataclasses."""
    return Term(
        row.get("types", ()),
        row.get("default", ...),
        row.get("choices", ()),
        field,
        is_required=bool(row.get("required")),
    )


def passed_on(section: str, fields: Iterable[str]) -> dict[str, Term]:
    """The keys of a section that the trainer hands to Megatron as they are."""
    return {f"{section}.{field}": Term(field=field) for field in fields if field in FIELDS}
