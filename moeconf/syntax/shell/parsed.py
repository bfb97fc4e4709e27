"""The statements of each text that a script runs."""

import re

from moeconf.syntax.shell.steps import Steps
from moeconf.syntax.shell.syntax import Statement, parse
from moeconf.syntax.shell.tokens import Scanner, Token
from moeconf.syntax.shell.values import Text, Value, searchable

_GIVES_FLAGS = re.compile(r"""(\w+)\+?=(?:\$\{?\1\}?|[\s"'\\])*+(?:--[A-Za-z]|\+*\w+\.[\w.]+=)""")

Lines = list[list[Statement]]


class Parsed:
    """Each text is parsed once, however often it is run or the script is attempted."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._lines: dict[int, tuple[object, Lines]] = {}
        self._unsearched: list[list[Token]] = []
        self._given_flags: set[str] = set()

    def of_text(self, text: Value, pasted: bool = False) -> Lines:
        if id(text) not in self._lines:
            self._steps.spend(5 + len(searchable(text)) / 100, None)
            tokens = Scanner(Text(text), self._steps, pasted).tokens()
            self._unsearched.append(tokens)
            self._lines[id(text)] = text, parse(tokens)
        return self._lines[id(text)][1]

    def of_tokens(self, tokens: list[Token]) -> Lines:
        if id(tokens) not in self._lines:
            self._lines[id(tokens)] = tokens, parse(tokens)
        return self._lines[id(tokens)][1]

    def is_given_flags(self, name: str) -> bool:
        while self._unsearched:
            matches = (_GIVES_FLAGS.match(token.text) for token in self._unsearched.pop())
            self._given_flags.update(match[1] for match in matches if match)
        return name in self._given_flags
