"""The commands `s`, `d` and `p` of sed, for all lines, for one, or for those that match."""

import functools
import re
from typing import NamedTuple

from moeconf.syntax.shell.regexes import Regex
from moeconf.syntax.shell.steps import Steps
from moeconf.syntax.shell.values import (
    NEWLINE,
    NotKnown,
    Piece,
    Value,
    joined,
    known,
    lines_of,
    rewritten,
    text_of,
    without,
)

_COMMAND = re.compile(
    r"""[\s;]*+ (?: (?P<line>\d{1,9}) | /(?P<address>(?:[^/\\]|\\.)++)/ )? [ ]*+
    (?: (?P<letter>[dp])
      | s(?P<sign>[^\w\s\\]) (?P<old>(?:(?!(?P=sign))[^\\]|\\.)++) (?P=sign)
        (?P<new>(?:(?!(?P=sign))[^\\\n]|\\.)*+) (?P=sign) (?P<flags>[gp]*+) )
    [ ]*+ (?: [;\n][\s;]*+ | \Z )""",
    re.X,
)


class _Command(NamedTuple):
    line: int | None
    address: Regex | None
    letter: str
    old: Regex | None
    new: str
    flags: str


class Sed:
    def __init__(self, script: Value, steps: Steps, extended: bool) -> None:
        self._steps, self._extended = steps, extended
        self._commands: list[_Command] = []
        text, start = known(script), 0
        while start < len(text):
            if not (match := _COMMAND.match(text, start)):
                raise NotKnown
            self._commands.append(self._command(match))
            steps.spend(1, None)
            start = match.end()

    def _command(self, match: re.Match[str]) -> _Command:
        old = self._regex(match["old"])
        if old and (
            not old.is_longest or (match["sign"] != "/" and "\\" + match["sign"] in match[0])
        ):
            raise NotKnown
        line = int(match["line"]) if match["line"] else None
        address = self._regex(match["address"])
        return _Command(line, address, match["letter"], old, match["new"], match["flags"] or "")

    def _regex(self, pattern: str | None) -> Regex | None:
        if pattern is None:
            return None
        return Regex(pattern, self._steps, extended=self._extended, ignores_case=False)

    def applied_to(self, text: Value, is_quiet: bool) -> Value:
        known(text)
        printed: list[Piece] = []
        for number, line in enumerate(lines_of(text), 1):
            self._steps.spend(0.5 + len(self._commands) / 10, None)
            lines = self._printed(without(line, "\n"), number, is_quiet)
            printed += joined(lines, "\n")
            if lines and text_of(line).endswith("\n"):
                printed += NEWLINE
        return tuple(printed)

    def _printed(self, line: Value, number: int, is_quiet: bool) -> list[Value]:
        printed: list[Value] = []
        for command in self._commands:
            if command.line not in (None, number):
                continue
            if command.address and not command.address.search(text_of(line)):
                continue
            if command.letter == "d":
                return printed
            if command.old is None:
                printed.append(line)
            elif command.old.search(text_of(line)):
                line = self._substituted(line, command.old, command)
                if "p" in command.flags:
                    printed.append(line)
        return printed if is_quiet else [*printed, line]

    def _substituted(self, line: Value, old: Regex, command: _Command) -> Value:
        pattern = old.for_text(text_of(line))
        matches = list(pattern.finditer(text_of(line)))
        is_global = "g" in command.flags
        if is_global and len(matches) > 1 and not all(match[0] for match in matches):
            raise NotKnown  # sed and Python differ on empty matches
        self._steps.spend(len(matches) * (1 + len(command.new)) / 50, None)
        replacement = functools.partial(_replacement, command.new)
        return rewritten(line, pattern, replacement, most=None if is_global else 1)


def _replacement(template: str, match: re.Match[str]) -> str:
    def meaning(sign: re.Match[str]) -> str:
        character = sign[0][-1]
        if sign[0] == "&":
            return match[0]
        if character in "0123456789" and int(character) <= match.re.groups:
            return match[int(character)] or ""
        if character == "n":
            return "\n"
        if character.isalnum():
            raise NotKnown
        return character

    return re.sub(r"&|\\.", meaning, template)
