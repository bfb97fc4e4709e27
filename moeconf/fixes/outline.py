"""A script's text as it is written: its words, their quotes, and where each variable is used.

The interpreter follows one way through a script. This also sees the branches that it passes over.
"""

import bisect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from moeconf.diagnostics import Location
from moeconf.syntax.commands import is_script, without_prompts
from moeconf.syntax.limits import Refusal
from moeconf.syntax.shell.assignments import ASSIGNMENT, DECLARATIONS
from moeconf.syntax.shell.steps import Steps
from moeconf.syntax.shell.tokens import Scanner, Token
from moeconf.syntax.shell.values import Piece, Text
from moeconf.syntax.source import Source

_KEYWORDS = ("if", "then", "elif", "else", "do", "{", "!")
_EXPANSION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|\$\{(?:[^{}]|\{[^{}]*+\})*+\}|`[^`]*+`"
_PLAIN = r"""[^\s'"\\;&|(){}<>]"""
_WORDS = {
    "": re.compile(
        rf"""(?!#|\d[<>])(?:{_EXPANSION}|\\.|'[^']*+'|"(?:{_EXPANSION}|\\[\s\S]|[^"\\])*+"|{_PLAIN})++"""
    ),
    '"': re.compile(rf"""(?!#|\d[<>])(?:{_EXPANSION}|\\".*?\\"|\\.|'[^'"]*+'|{_PLAIN})++"""),
    "'": re.compile(rf"""(?!#|\d[<>])(?:{_EXPANSION}|"[^'"]*+"|\\[^'\n]|{_PLAIN})++"""),
}
"""One word, outside quotes and inside each kind."""
_BLANKS = re.compile(r"(?:[ \t]|\\{1,2}\n)*+")


class Extent(NamedTuple):
    start: int
    end: int


class _Token(NamedTuple):
    """A word of the script, before anything in it is expanded."""

    start: int
    text: str
    statement: int
    variable: str | None
    """The one that the token assigns, or whose array it stands in."""
    is_shown: bool
    """It is an argument of an `echo` that only prints."""
    is_arithmetic: bool


class Outline:
    def __init__(self, source: Source) -> None:
        is_pasted = not is_script(source)
        self.path = source.path
        self.text = without_prompts(source).text if is_pasted else source.text
        self._lines = [0, *(line_end.end() for line_end in re.finditer("\n", self.text))]
        try:
            tokens = Scanner(Text.of_file(self.path, self.text), Steps(), is_pasted).tokens()
        except Refusal:  # a file of another kind, which the script names
            tokens = []
        self._tokens = [
            written
            for number, (statement, ending) in enumerate(_statements(tokens))
            for written in self._written(statement, number, ending)
        ]

    def _written(self, statement: list[Token], number: int, ending: str) -> Iterator[_Token]:
        words = [token.text for token in statement if token.text not in _KEYWORDS] or [""]
        is_stored = any(t.kind == "redirect" and not t.text.endswith("&2") for t in statement)
        is_shown = words[0] in ("echo", "printf") and "-v" not in words
        is_shown = is_shown and not is_stored and ending not in ("|", "|&")
        may_assign = True
        for token in statement:
            assignment = ASSIGNMENT.match(token.text) if may_assign else None
            if not (assignment or token.text in _KEYWORDS or words[0] in DECLARATIONS):
                may_assign = False
            elements = token.inner if token.kind == "word" and token.inner else []
            for each in (token, *elements):
                if (start := self.offset(each.location)) is not None:
                    is_arithmetic = words[0] == "let" or re.search(r"\(\(|\[", each.text)
                    variable = assignment[1] if assignment else None
                    yield _Token(start, each.text, number, variable, is_shown, bool(is_arithmetic))

    def offset(self, location: Location | None) -> int | None:
        """None for a place that is not in this text."""
        if location is None or location.path != self.path or location.line > len(self._lines):
            return None
        return self._lines[location.line - 1] + location.column - 1

    def literal(self, piece: Piece) -> Extent | None:
        """Where a piece of a word stands in this text, if it does so letter for letter."""
        start = self.offset(piece.location)
        if start is None or not piece.text or not self.text.startswith(piece.text, start):
            return None
        return Extent(start, start + len(piece.text))

    def token_at(self, offset: int) -> _Token | None:
        index = bisect.bisect_right(self._tokens, offset, key=lambda token: token.start) - 1
        token = self._tokens[index] if index >= 0 else None
        return token if token and offset < token.start + len(token.text) else None

    def variable_at(self, offset: int) -> str | None:
        """The variable that is given the text at `offset`."""
        token = self.token_at(offset)
        return token.variable if token else None

    def starts_a_token(self, offset: int) -> bool:
        token = self.token_at(offset)
        return token is not None and token.start == offset

    def quote_at(self, offset: int) -> str:
        """The quote that is open just before `offset`, or else an empty text."""
        token, quote = self.token_at(offset - 1), ""
        characters = iter(self.text[token.start : offset] if token else "")
        for character in characters:
            if character == "\\" and quote != "'":
                next(characters, None)
            elif character == quote:
                quote = ""
            elif character in "'\"" and not quote:
                quote = character
        return quote

    def word_at(self, offset: int) -> Extent | None:
        """The word that starts at `offset`, with any expansions in it as they are written."""
        match = _WORDS[self.quote_at(offset)].match(self.text, offset)
        return Extent(*match.span()) if match else None

    def word_after(self, offset: int) -> Extent | None:
        """The next word of the same command or line."""
        blanks = _BLANKS.match(self.text, offset)
        return self.word_at(blanks.end()) if blanks and blanks[0] else None

    def uses(self, name: str) -> Iterator[int]:
        """Where a variable is read, other than to print it or to give itself a new value."""
        for match in re.finditer(rf"(\$\{{?[#!]?)?\b{name}\b(?!\+?=[^=])|\${name}\b", self.text):
            start, is_expanded = match.start(), match[0].startswith("$")
            token = self.token_at(start)
            if token is None:  # in a comment, or in a here-document
                line = self.text[self.text.rfind("\n", 0, start) + 1 : start]
                if is_expanded and not re.search(r"(^|\s)#", line):
                    yield start
            elif token.variable != name and not token.is_shown:
                is_key = self.text[start - 1 : start] == "."
                if is_expanded or (token.is_arithmetic and not is_key):
                    yield start


def _statements(tokens: list[Token]) -> Iterator[tuple[list[Token], str]]:
    """Each run of words, with the operator that ends it."""
    statement: list[Token] = []
    for token in tokens:
        if token.kind in ("word", "redirect", "input", "[[", "(("):
            statement.append(token)
        else:
            yield statement, token.kind
            statement = []
    yield statement, ""


class Variables:
    """Follows a variable to all that it feeds, through every file of a script."""

    def __init__(self, main: Outline, sources: Mapping[str, Source]) -> None:
        self._sources, self._outlines = sources, {main.path: main}

    def outline(self, path: str) -> Outline:
        if path not in self._outlines:
            self._outlines[path] = Outline(self._sources[path])
        return self._outlines[path]

    def consumers(
        self, name: str, is_meant: Callable[[str, int], bool] = lambda path, offset: False
    ) -> set[tuple[str, int]]:
        """The statements that get the variable's value, less the uses that `is_meant` picks out."""
        found, waiting, seen = set(), [name], {name}
        while waiting:
            name = waiting.pop()
            paths = [path for path, source in self._sources.items() if name in source.text]
            for outline in map(self.outline, paths):
                for offset in outline.uses(name):
                    if is_meant(outline.path, offset):
                        continue
                    token = outline.token_at(offset)
                    if token is None or token.variable is None:
                        found.add((outline.path, token.statement if token else -offset))
                    elif token.variable not in seen:
                        seen.add(token.variable)
                        waiting.append(token.variable)
        return found
