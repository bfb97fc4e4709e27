"""Glob patterns, and the edits that `${name#pattern}` and its like make with them."""

import fnmatch
import re
from collections.abc import Callable

from moeconf.syntax.shell.steps import Steps
from moeconf.syntax.shell.values import NotKnown, Value, known

_CLASSES = {
    "space": " \t\n\r\f\v",
    "blank": " \t",
    "digit": "0-9",
    "xdigit": "0-9a-fA-F",
    "alpha": "a-zA-Z",
    "alnum": "a-zA-Z0-9",
    "upper": "A-Z",
    "lower": "a-z",
}
# An escape or an extended pattern that a variable brings in, or a quote inside brackets.
_NOT_FOLLOWED = re.compile(r"\\|[?*+@!]\(|\[[=.]")


def without_classes(pattern: str) -> str:
    def characters(match: re.Match[str]) -> str:
        if match[1] not in _CLASSES:
            raise NotKnown
        return _CLASSES[match[1]]

    return re.sub(r"\[:(\w+):\]", characters, pattern)


def as_glob(pattern: Value) -> str:
    """In the syntax of `fnmatch`. Quoted pieces match only themselves."""
    known(pattern)
    glob = ""
    for piece in pattern:
        if piece.mode != "quoted":
            if _NOT_FOLLOWED.search(piece.text):
                raise NotKnown
            glob += piece.text
        elif glob.rfind("[") <= glob.rfind("]"):
            glob += re.sub(r"[*?[]", r"[\g<0>]", piece.text)
        elif re.search(r"[]!^-]", piece.text):
            raise NotKnown
        else:
            glob += piece.text
    return without_classes(glob).replace("[^", "[!")


class Patterns:
    def __init__(self, steps: Steps, ignores_case: bool = False) -> None:
        self.steps, self.ignores_case = steps, ignores_case

    def matcher(self, pattern: Value) -> Callable[[str], bool]:
        size = len(known(pattern))
        self.steps.spend(1 + size / 4 + size**2 / 10_000, None)
        glob = as_glob(pattern)

        def matches(text: str) -> bool:
            self.steps.spend(0.02 + len(text) * size / 5000, None)
            if self.ignores_case:
                return fnmatch.fnmatchcase(text.lower(), glob.lower())
            return fnmatch.fnmatchcase(text, glob)

        return matches

    def edited(self, text: str, operator: str, pattern: Value, replacement: Value) -> str:
        if operator in ("^", "^^", ",", ",,") and not pattern:
            end = len(text) if len(operator) == 2 else 1
            return (text[:end].upper() if operator[0] == "^" else text[:end].lower()) + text[end:]
        if operator in ("#", "##", "%", "%%"):
            return Patterns(self.steps)._at_an_end(text, operator, pattern, "")
        # Since bash 5.2, an & stands for the match.
        is_special = any({*p.text} & {*"&\\"} for p in replacement if p.mode != "quoted")
        if is_special or not operator.startswith("/"):
            raise NotKnown
        if operator in ("/#", "/%"):
            return self._at_an_end(text, operator, pattern, known(replacement))
        return self._replaced(text, pattern, known(replacement), only_once=operator == "/")

    def _at_an_end(self, text: str, operator: str, pattern: Value, new: str) -> str:
        matches, cuts = self.matcher(pattern), range(len(text) + 1)
        if "#" in operator:
            ends = cuts if operator == "#" else reversed(cuts)
            return next((new + text[end:] for end in ends if matches(text[:end])), text)
        starts = reversed(cuts) if operator == "%" else cuts
        return next((text[:start] + new for start in starts if matches(text[start:])), text)

    def _replaced(self, text: str, pattern: Value, new: str, only_once: bool) -> str:
        matches, written = self.matcher(pattern), known(pattern)
        if not text:
            return new if written and matches("") else ""
        longest = len(text) if "*" in written else len(written)
        result, start = [], 0
        while start < len(text) and longest:
            ends = range(min(start + longest, len(text)), start, -1)
            end = next((end for end in ends if matches(text[start:end])), None)
            self.steps.spend(len(new) / 200, None)
            result.append(text[start] if end is None else new)
            start = end or start + 1
            if end and only_once:
                break
        return "".join(result) + text[start:]
