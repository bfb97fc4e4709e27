"""What a format does to give a field a value. Printed fixes and text edits both come from these."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from moeconf.config.catalog import OWNERS, declared
from moeconf.config.declare import Expression
from moeconf.config.patterns import pattern_text
from moeconf.diagnostics import Edit
from moeconf.syntax.document import Path

_LONGEST_PLAIN_PATTERN = 12


class SetKey(NamedTuple):
    """Give a key of a YAML or JSON file a value."""

    keys: Path
    value: Any
    file: str | None = None
    """The file that holds the key, if that is not the one which is checked."""


class RemoveKey(NamedTuple):
    keys: Path
    file: str | None = None
    off: Any = ...
    """A value that means the same, for a key that `<<` brings in. `...` if there is none."""


class SetFlag(NamedTuple):
    """Put a flag on the launch, in place of any that has one of its names."""

    name: str
    values: tuple[str, ...] = ()
    other_names: tuple[str, ...] = ()


class RemoveFlag(NamedTuple):
    name: str
    other_names: tuple[str, ...] = ()


class SetOverride(NamedTuple):
    """Put Hydra's `key=text` on the launch."""

    key: str
    text: str
    sign: str = ""
    """What stands before the key if it is added: `+`, `++` or nothing."""


class SetEntry(NamedTuple):
    """Set an entry of the JSON object that one key or flag holds."""

    holder: SetKey | SetFlag
    """Only its place counts, and not its value."""
    key: str
    value: Any


class SetOption(NamedTuple):
    """Only moeconf's `--set` gives the field this value."""

    field: str
    value: Any
    is_given: bool = False
    """The caller sets the field already. Otherwise, the file has no place for it."""


Change = SetKey | RemoveKey | SetFlag | RemoveFlag | SetOverride | SetEntry | SetOption
Writer = Callable[[Edit], list[Change]]
"""How one job's file takes new values. It is handed a whole edit, since fields share flags."""


def as_flat_keys(edit: Edit) -> list[Change]:
    return [SetKey((field,), compact(field, value)) for field, value in edit.items()]


def without_repeats(changes: Iterable[Change]) -> list[Change]:
    return list({repr(change): change for change in changes}.values())


def compact(field: str, value: Any) -> Any:
    """A long list as the pattern that stands for it, where moeconf itself reads the field."""
    is_long = isinstance(value, list) and len(value) > _LONGEST_PLAIN_PATTERN
    if is_long and field in OWNERS and Expression in declared(field).markers:
        return pattern_text(value)
    return value
