"""How new values are written for a trainer that composes its config as Hydra does."""

import functools
from collections.abc import Mapping
from typing import Any, Protocol

from moeconf.diagnostics import Edit
from moeconf.readers.changes import Change, SetKey, SetOption, SetOverride
from moeconf.readers.reading import Reading
from moeconf.syntax.commands import Command
from moeconf.syntax.hydra.tree import ABSENT, Tree, path_of
from moeconf.syntax.hydra.values import write_value


class _Launch(Protocol):
    @property
    def tree(self) -> Tree: ...
    @property
    def command(self) -> Command | None: ...


class _JobKeys(Protocol):
    """What is needed here of one job's view of the trainer's config."""

    @property
    def reading(self) -> Reading: ...
    @property
    def launch(self) -> _Launch: ...
    def translate(self, field: str, value: Any, /) -> Mapping[str, Any]: ...
    def maybe(self, key: str, *, default: Any) -> Any: ...


def set_writer(keys: _JobKeys) -> None:
    keys.reading.write = functools.partial(_changes, keys)


def _changes(keys: _JobKeys, edit: Edit) -> list[Change]:
    changes: list[Change] = []
    by_key: dict[str, Any] = {}
    for field, value in edit.items():
        translated = {field: value} if "." in field else keys.translate(field, value)
        by_key |= translated
        if not translated:
            changes.append(SetOption(field, value))
    # Of the switches that go with a value, only those that differ need writing.
    needed = {key: new for key, new in by_key.items() if keys.maybe(key, default=ABSENT) != new}
    return [_change(keys.launch, key, new) for key, new in needed.items()] + changes


def _change(launch: _Launch, key: str, value: Any) -> Change:
    if launch.command is None:
        return SetKey(path_of(key), value)
    return SetOverride(key, write_value(value), _sign(launch.tree, key))


def _sign(tree: Tree, key: str) -> str:
    """Hydra wants `+` before a key that its config lacks, and refuses a second `+` for it."""
    if key in tree.added:
        return "++"
    return "+" if tree.at(path_of(key)) is ABSENT else ""
