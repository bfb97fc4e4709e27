"""Hover and completion. Neither waits for a check, or reads a file of the user's."""

from collections.abc import Iterator
from typing import Any

from lsprotocol import types
from pygls.workspace import PositionCodec

from moeconf.config.plain import shorten
from moeconf.config.typecheck import Boolean, Choice, ListOf
from moeconf.lsp import cursor
from moeconf.lsp.glossary import Entry, Glossary
from moeconf.lsp.positions import Lines
from moeconf.lsp.results import OpenDocument
from moeconf.schema.fields import options
from moeconf.syntax.commands import is_mapping, is_script
from moeconf.syntax.scalars import yaml_text
from moeconf.syntax.source import Source

_TYPES = {
    "switch": "no value",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "json": "JSON",
    "ints": "whole numbers with commas",
    "pattern": "a whole number or a pattern",
    "list": "a list",
    "dict": "a mapping",
    "other": "a value",
}


class Assistance:
    def __init__(self, document: OpenDocument, glossary: Glossary, codec: PositionCodec) -> None:
        self._glossary, self._lines = glossary, Lines(document.text, codec)
        source = Source(document.path, "\n".join(self._lines.lines))
        self._is_json = document.path.endswith(".json")
        is_yaml = document.path.endswith((".yaml", ".yml"))
        self._is_mapping = not is_script(source) and (is_yaml or is_mapping(source))

    def hover(self, position: types.Position) -> types.Hover | None:
        spot = self._spot(position)
        if spot is None or spot.is_value or (entry := self._entry(spot)) is None:
            return None
        text = f"**`{spot.name}`** ({entry.owner})\n\n{_described(entry)}"
        return types.Hover(_markdown(text), self._lines.within(position.line, spot.start, spot.end))

    def completions(
        self, position: types.Position, only_values: bool
    ) -> list[types.CompletionItem]:
        spot = self._spot(position)
        if spot is None or (only_values and not spot.is_value):
            return []
        span = self._lines.within(position.line, spot.start, spot.end)
        items = list(self._values(spot) if spot.is_value else self._names(spot))
        for item in items:
            item.text_edit = types.TextEdit(span, item.label)
        return items

    def _spot(self, position: types.Position) -> cursor.Spot | None:
        find = cursor.in_mapping if self._is_mapping else cursor.in_script
        return find(self._lines.lines, *self._lines.place(position))

    def _entry(self, spot: cursor.Spot) -> Entry | None:
        return (self._glossary.flags if spot.is_flag else self._glossary.keys).get(spot.name)

    def _values(self, spot: cursor.Spot) -> Iterator[types.CompletionItem]:
        entry = self._entry(spot)
        if entry is None or (spot.is_further_value and not entry.term.takes_several):
            return
        values = _choices(entry) or ([True, False] if _is_boolean(entry) else [])
        for value in values:
            is_quoted = self._is_mapping and not self._is_json  # `no` and `off` are no text there
            label = value if isinstance(value, str) and not is_quoted else yaml_text(value)
            detail = "the default" if value == entry.term.default else None
            yield types.CompletionItem(
                label, kind=types.CompletionItemKind.EnumMember, detail=detail
            )

    def _names(self, spot: cursor.Spot) -> Iterator[types.CompletionItem]:
        """The editor narrows them down by what has been typed."""
        if spot.is_flag:
            for name, flag in self._glossary.flags.items():
                yield _item(name, flag)
            return
        prefix = spot.name[: spot.name.rfind(".") + 1]
        below: dict[str, Entry | None] = {}
        for key, entry in self._glossary.keys.items():
            if key.startswith(prefix):
                name, is_a_section, _ = key.removeprefix(prefix).partition(".")
                below[name] = None if is_a_section else below.get(name, entry)
        for name, found in sorted(below.items()):
            yield (
                _item(name, found)
                if found
                else types.CompletionItem(name, kind=types.CompletionItemKind.Module)
            )


def _item(name: str, entry: Entry) -> types.CompletionItem:
    return types.CompletionItem(
        name,
        kind=types.CompletionItemKind.Property,
        detail=entry.owner,
        documentation=_markdown(_described(entry)),
        deprecated=True if entry.field and entry.field.deprecated else None,
    )


def _markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)


def _described(entry: Entry) -> str:
    term, field = entry.term, entry.field
    paragraphs = [term.meaning, entry.doc]
    if field and field.deprecated:
        paragraphs.append(f"Deprecated. {field.deprecated}")
    facts = [f"Takes {takes}." if (takes := _takes(entry)) else ""]
    if term.is_required:
        facts.append("It is required.")
    elif term.default is not ...:
        facts.append(f"The default is {_code(term.default)}.")
    paragraphs.append(" ".join(filter(None, facts)))
    return "\n\n".join(filter(None, paragraphs))


def _takes(entry: Entry) -> str:
    term = entry.term
    if term.choices:
        listed = ", ".join(map(_code, term.choices))
        return f"{'any' if term.takes_several else 'one'} of {listed}"
    if not term.types:
        return entry.field.shape.describe() if entry.field else ""
    kinds = ", or ".join(_TYPES.get(name, name) for name in term.types)
    return f"several values, each {kinds}" if term.takes_several else kinds


def _code(value: Any) -> str:
    return f"`{shorten(value if isinstance(value, str) and value else yaml_text(value))}`"


def _choices(entry: Entry) -> list[Any]:
    """Those of the flag or key itself, or else those of its field."""
    if entry.term.choices or entry.field is None or "switch" in entry.term.types:
        return list(entry.term.choices)
    shapes = []
    for shape in options(entry.field.shape):
        shapes += options(shape.item) if isinstance(shape, ListOf) else [shape]
    choices = (each for shape in shapes if isinstance(shape, Choice) for each in shape.choices)
    return list(dict.fromkeys(choices))


def _is_boolean(entry: Entry) -> bool:
    term = entry.term
    if term.types or entry.field is None:
        return "bool" in term.types or isinstance(term.default, bool)
    return any(isinstance(shape, Boolean) for shape in options(entry.field.shape))
