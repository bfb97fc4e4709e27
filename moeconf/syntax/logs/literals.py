"""What Python's `repr` and `pprint` wrote, as a document. It is parsed, and never evaluated."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from moeconf.diagnostics import Location
from moeconf.syntax.document import Document, Entry
from moeconf.syntax.limits import MAX_DEPTH
from moeconf.syntax.logs.lines import Line

_STRING = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
_TOKEN = re.compile(
    rf"(?P<string>b?{_STRING})|(?P<object><(?:[^<>]++|<[^<>]*+>)*+>)|(?P<word>[\w.+-]++)"
    r"""|['"].*+|\S"""  # a quote that is not closed takes the rest, which is searched only once
)
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"True": True, "False": False, "None": None}
_NUMBER = re.compile(r"[-+]?(?:(\d{1,30})|\d{1,30}\.?\d{0,30}(?:e[-+]?\d{1,3})?|inf|nan)", re.ASCII)
_MEMBER = re.compile(rf"<\w+\.(\w+): (?:({_STRING})|[^<>]*)>")


class Damaged(Exception):
    """Something else was printed into it, or a part is missing."""


class _Token(NamedTuple):
    kind: str | None
    text: str
    location: Location


def depth_change(text: str) -> int:
    """How many brackets a line leaves open."""
    signs = [token[0] for token in _TOKEN.finditer(text) if token.lastgroup is None]
    return sum(map(signs.count, _CLOSING)) - sum(map(signs.count, _CLOSING.values()))


def parse_literal(lines: Sequence[Line], path: str) -> Document:
    """A dataclass becomes a mapping, and an enum's member or a dtype its name."""
    parser = _Parser(_tokens(lines, path))
    parser.document.root = parser.value(depth=0)
    return parser.document


def strings_in(line: Line, path: str) -> list[tuple[str, Location]]:
    """The items of a printed list of strings."""
    tokens = [token for token in _tokens([line], path) if token.kind == "string"]
    return [(_string(token.text), token.location) for token in tokens]


def _tokens(lines: Sequence[Line], path: str) -> Iterator[_Token]:
    for line in lines:
        for token in _TOKEN.finditer(line.text):
            location = Location(path, line.number, line.column + token.start())
            yield _Token(token.lastgroup, token[0], location)


class _Parser:
    def __init__(self, tokens: Iterator[_Token]) -> None:
        self.document = Document()
        self._tokens, self._next = tokens, next(tokens, None)
        self._mappings: list[dict[Any, Any]] = []
        """Keeps each alive, since the document knows them by their `id`."""

    def value(self, depth: int) -> Any:
        token = self._take()
        if depth > MAX_DEPTH:
            raise Damaged
        if token.kind == "string":
            parts = [_string(token.text)]
            while self._next and self._next.kind == "string":  # pprint wraps long ones
                parts.append(_string(self._take().text))
            return "".join(parts)
        if token.kind == "object":
            member = _MEMBER.fullmatch(token.text)
            return (_string(member[2]) if member[2] else member[1]) if member else token.text
        if token.kind == "word" and self._skip("("):
            arguments = self._items(")", depth)
            is_a_wrapper = isinstance(arguments, list) and len(arguments) == 1
            return arguments[0] if is_a_wrapper else arguments
        if token.kind == "word":
            return _word(token.text)
        if token.text not in _CLOSING:
            raise Damaged
        items = self._items(_CLOSING[token.text], depth)
        return {} if token.text == "{" and not items else items

    def _items(self, closing: str, depth: int) -> Any:
        items: list[Any] = []
        mapping: dict[Any, Any] = {}
        entries: dict[Any, Entry] = {}
        while not self._skip(closing):
            first = self._next
            item = self.value(depth + 1)
            if first and (self._skip(":") or self._skip("=")):
                key = str(item) if isinstance(item, list | dict) else item
                entries[key] = Entry(key, first.location, None, None)
                mapping[key] = self.value(depth + 1)
            else:
                items.append(item)
            if not self._skip(",") and not (self._next and self._next.text == closing):
                raise Damaged
        if items and mapping and closing != ")":
            raise Damaged
        if not mapping:
            return items
        self._mappings.append(mapping)
        self.document.entries[id(mapping)] = entries
        return mapping

    def _take(self) -> _Token:
        token, self._next = self._next, next(self._tokens, None)
        if token is None:
            raise Damaged
        return token

    def _skip(self, sign: str) -> bool:
        found = self._next is not None and self._next.kind is None and self._next.text == sign
        if found:
            self._take()
        return found


def _word(text: str) -> Any:
    if number := _NUMBER.fullmatch(text):
        return int(text) if number[1] else float(text)
    return _CONSTANTS.get(text, text.removeprefix("torch."))


def _string(text: str) -> str:
    text = text.removeprefix("b")
    if "\\" not in text:
        return text[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(text))
    except (SyntaxError, ValueError):
        raise Damaged from None
