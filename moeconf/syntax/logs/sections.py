"""A config that is printed as `[section]` headings, each above its `key: repr` lines."""

import re
from collections.abc import Sequence
from typing import Any

from moeconf.diagnostics import Location
from moeconf.syntax.document import Document, Entry
from moeconf.syntax.logs.lines import Line
from moeconf.syntax.logs.literals import Damaged, parse_literal

HEADING = re.compile(r"\[([a-z_]++)\][^:]*+:$")
ENTRY = re.compile(r"  ([a-z_]\w*+): ")
LAST_LINE = re.compile(r"={20,}$")
_REMARK = "  ("


class Unprintable(str):
    """A value whose `repr` is no literal."""


def parse_sections(lines: Sequence[Line], path: str) -> Document:
    """Raises `Damaged` unless it is whole, since what it leaves out has a meaning."""
    if not LAST_LINE.match(lines[-1].text):
        raise Damaged
    document = Document({})
    section: dict[str, Any] | None = None
    for line in lines:
        if heading := HEADING.match(line.text):
            if heading[1] in document.root:  # two ranks printed at once
                raise Damaged
            section = document.root[heading[1]] = {}
            _note(document, document.root, heading[1], line, path)
        elif (entry := ENTRY.match(line.text)) and section is not None:
            section[entry[1]] = _value(line, entry.end(), path)
            _note(document, section, entry[1], line, path)
    return document


def _note(document: Document, mapping: dict[str, Any], key: str, line: Line, path: str) -> None:
    location = Location(path, line.number, line.column + line.text.index(key))
    document.entries.setdefault(id(mapping), {})[key] = Entry(key, location, None, None)


def _value(line: Line, start: int, path: str) -> Any:
    """A remark in brackets may follow it, after two spaces."""
    text = line.text[start:].partition(_REMARK)[0]
    try:
        # The brackets make the parser take all of the text.
        (value,) = parse_literal([line._replace(text=f"[{text}]")], path).root
    except (Damaged, ValueError):
        return Unprintable(text)
    return value
