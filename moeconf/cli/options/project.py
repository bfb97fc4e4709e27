"""The options in moeconf.toml, or in `[tool.moeconf]` of a pyproject.toml."""

import fnmatch
import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from moeconf.cli.options.table import SCRIPT_ARGUMENTS, Kind, Layer, Option
from moeconf.cli.options.written import beside, option_named, take
from moeconf.config.catalog import OWNERS
from moeconf.config.plain import show
from moeconf.diagnostics import Location
from moeconf.rules.files import BAD_OPTION, BAD_SYNTAX
from moeconf.syntax.limits import Refusal
from moeconf.syntax.source import Source

_SECTIONS = ("models", "override", "exclude")


class Project(NamedTuple):
    folder: str
    options: Layer
    overrides: list[tuple[list[str], Layer]]
    """Each with its patterns of files."""
    models: dict[str, str]
    exclude: list[str]

    def layers_for(self, path: str) -> list[Layer]:
        narrowed = (layer for patterns, layer in self.overrides if self._matches(path, patterns))
        return [self.options, *narrowed]

    def excludes(self, path: str) -> bool:
        return self._matches(path, self.exclude)

    def _matches(self, path: str, patterns: list[str]) -> bool:
        names = os.path.relpath(path, self.folder).split(os.sep)
        return any(_starts_with(names, _parts(pattern)) for pattern in patterns)


def _parts(pattern: str) -> list[str]:
    """As in .gitignore, a pattern without a slash inside it matches at any depth."""
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    return parts if "/" in pattern.rstrip("/") else ["**", *parts]


def _starts_with(names: Sequence[str], parts: Sequence[str]) -> bool:
    """A pattern that matches a folder matches all that is in it."""
    if not parts:
        return True
    if parts[0] == "**":
        return any(_starts_with(names[skipped:], parts[1:]) for skipped in range(len(names) + 1))
    is_same = bool(names) and fnmatch.fnmatchcase(names[0], parts[0])
    return is_same and _starts_with(names[1:], parts[1:])


def read_project(source: Source, section: tuple[str, ...]) -> Project | None:
    """None if the file lacks that section. Raises `Refusal`."""
    root: Any = _parsed(source)
    for key in section:
        if not isinstance(root, dict) or key not in root:
            return None
        root = root[key]
    folder = os.path.dirname(source.path)
    start = re.search(r"(?m)^[ \t\[]*tool\W+moeconf", source.text) if section else None
    top = _Table(source, start.start() if start else 0, root)
    if "tool" in top.entries and not section:
        hint = "That header belongs in a pyproject.toml. Here, write the options at the top."
        raise Refusal(BAD_OPTION, "moeconf.toml has no table [tool]", top.place("tool"), hint)
    overrides = [(table.files(), table.options(but=("files",))) for table in top.overrides()]
    return Project(folder, top.options(_SECTIONS), overrides, top.models(), top.texts("exclude"))


def _parsed(source: Source) -> dict[str, Any]:
    try:
        return tomllib.loads(source.text, parse_float=Decimal)  # the release 0.20 is not 0.2
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        cause, _, place = str(error).partition(" (at ")
        numbers = [*map(int, re.findall(r"\d+", place))] or [len(source.lines()), 1]
        location = Location(source.path, numbers[0], numbers[-1])
        raise Refusal(BAD_SYNTAX, f"invalid TOML: {cause}", location) from None


class _Table:
    def __init__(self, source: Source, offset: int, entries: Any) -> None:
        """The table's text starts at `offset`."""
        self.source, self.offset = source, offset
        if not isinstance(entries, dict):
            raise Refusal(BAD_OPTION, f"{_shown(entries)} is no table", source.locate(offset))
        self.entries: dict[str, Any] = entries

    def place(self, key: str) -> Location:
        return self.source.locate(next(self._offsets(key), self.offset))

    def _offsets(self, key: str) -> Iterator[int]:
        """tomllib keeps no positions, so a key is looked for in the text."""
        written = rf"""(?m)^[^#\n]*?(?<![\w"'/-])(["']?{re.escape(key)}["']?)\s*[].=]"""
        return (key.start(1) for key in re.compile(written).finditer(self.source.text, self.offset))

    def options(self, but: Sequence[str]) -> Layer:
        layer: Layer = {}
        for key, value in self.entries.items():
            name, at = key.replace("_", "-"), self.place(key)
            if name == "script-args":
                layer[SCRIPT_ARGUMENTS] = self.texts(key)
            elif name not in but:
                _take_value(layer, option_named(name, at, [*but, "script-args"]), value, at)
        return layer

    def texts(self, key: str) -> list[str]:
        value = self.entries.get(key, [])
        values = value if isinstance(value, list) else [value]
        return [_text(each, key, self.place(key)) for each in values]

    def files(self) -> list[str]:
        if patterns := self.texts("files"):
            return patterns
        hint = 'Add the files that it is for, as in files = ["jobs/*.sh"].'
        raise Refusal(
            BAD_OPTION, "[[override]] has no files", self.source.locate(self.offset), hint
        )

    def overrides(self) -> Iterator["_Table"]:
        tables, starts = self.entries.get("override", []), self._offsets("override")
        if not isinstance(tables, list):
            hint = "Write its header with two pairs of brackets: [[override]]."
            raise Refusal(BAD_OPTION, "override is no list of tables", self.place("override"), hint)
        start = self.offset
        for entries in tables:
            start = next(starts, start)
            yield _Table(self.source, start, entries)

    def models(self) -> dict[str, str]:
        start = next(self._offsets("models"), self.offset)
        table = _Table(self.source, start, self.entries.get("models", {}))
        return {name: table._model(name) for name in table.entries}

    def _model(self, name: str) -> str:
        from moeconf.readers.catalogue import look_up

        value, at = self.entries[name], self.place(name)
        if not isinstance(value, str):
            hint = 'Put both sides in quotes, as in "/models/Qwen2.5-7B" = "Qwen2.5-7B".'
            raise Refusal(BAD_OPTION, f"the model for {show(name)} is no text", at, hint)
        model = beside(self.source.path, value)
        if model and os.path.exists(model):
            return os.path.abspath(model)
        if look_up(model) is None:
            message = f"{show(value)} is no file or folder, and no name in the catalogue"
            raise Refusal(BAD_OPTION, message, at, "`moeconf models` lists the names.")
        return model


def _take_value(layer: Layer, option: Option, value: Any, at: Location) -> None:
    if option.kind is Kind.SWITCH:
        if not isinstance(value, bool):
            raise Refusal(BAD_OPTION, f"{option.name} is true or false, not {_shown(value)}", at)
        layer[option.dest] = value
        return
    values = [value]
    if option.kind is Kind.PAIRS and isinstance(value, dict):
        values = list(_pairs(value))
    elif option.kind is not Kind.VALUE and isinstance(value, list):
        values = value
    for each in values:
        take(layer, option, _text(each, option.name, at), at)


def _pairs(table: dict[str, Any], above: str = "") -> Iterator[str]:
    """TOML makes tables of a trainer's dotted keys, and this joins them again."""
    for key, value in table.items():
        if isinstance(value, dict) and key not in OWNERS:
            yield from _pairs(value, f"{above}{key}.")
        elif isinstance(value, str | Decimal):
            yield f"{above}{key}={value}"
        else:
            yield f"{above}{key}={json.dumps(value, default=_plain)}"


def _plain(value: Any) -> float | str:
    return float(value) if isinstance(value, Decimal) else str(value)


def _shown(value: Any) -> str:
    return show(json.loads(json.dumps(value, default=_plain)))


def _text(value: Any, name: str, at: Location) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | Decimal):
        raise Refusal(BAD_OPTION, f"{name} takes text or a number, not {_shown(value)}", at)
    return str(value)
