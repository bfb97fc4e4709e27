"""POSIX regular expressions, as far as Python's mean the same and cannot backtrack for long."""

import re
import warnings

from moeconf.syntax.shell.patterns import without_classes
from moeconf.syntax.shell.steps import Steps
from moeconf.syntax.shell.values import NotKnown

_ATOM = re.compile(r"\[\^?+\]?+(?:\[:\w+:\]|[^]])*+\]|\\.|.", re.S)
_OPERATORS = "(){}+?|"
_SAME_ESCAPES = "sSwWbB"
_LONGEST = 200
_MOST_BACKTRACKING = 10**6


class Regex:
    def __init__(self, pattern: str, steps: Steps, extended: bool, ignores_case: bool) -> None:
        if len(pattern) > _LONGEST:
            raise NotKnown
        atoms = [_translated(atom, extended) for atom in _ATOM.findall(pattern)]
        self._steps = steps
        self._repeats = sum(atom in ("*", "+", "{") for atom in atoms)
        self._choices = sum(atom in ("?", "|") for atom in atoms)
        self.is_longest = "|" not in atoms or atoms[-2:] == [")", r"\Z"]
        """Whether its matches are POSIX's: the longest, and not the first that fits."""
        outline = "".join(atom if len(atom) == 1 else "a" for atom in atoms)
        # Repeated groups backtrack, and Python gives the other forms a meaning of its own.
        if re.search(r"\)[*+{]|\d{4}\}|\(\?|[*+?}][*+?]", outline):
            raise NotKnown
        try:
            with warnings.catch_warnings(action="error"):
                self._compiled = re.compile("".join(atoms), re.S | (re.I if ignores_case else 0))
        except (re.error, Warning, OverflowError):
            raise NotKnown from None

    def for_text(self, text: str) -> re.Pattern[str]:
        work = (len(text) + 1) ** (self._repeats + 1) * 2**self._choices
        if work > _MOST_BACKTRACKING:
            raise NotKnown
        self._steps.spend(0.2 + work / 20_000, None)
        return self._compiled

    def search(self, text: str) -> re.Match[str] | None:
        return self.for_text(text).search(text)


def _translated(atom: str, extended: bool) -> str:
    if atom.startswith("[") and len(atom) > 1:
        inside = without_classes(atom[1:-1].replace("\\", "\\\\"))
        return "[" + inside.replace("[", r"\[") + "]"
    if atom == "$":
        return r"\Z"
    character = atom[-1]
    if character in _OPERATORS:
        is_operator = extended == (atom == character)
        return character if is_operator else "\\" + character
    is_escape = len(atom) == 2
    has_a_meaning = character.isalnum() or character in "<>`'"
    if is_escape and has_a_meaning and character not in _SAME_ESCAPES:
        raise NotKnown
    return atom
