"""Per-layer patterns written as list arithmetic, such as `([0]*3+[1]*58)`. Parsed, never run."""

import itertools
import re

from moeconf.config.declare import MAX_LAYERS

MAX_DEPTH = 64
_MAX_WORK = 20 * MAX_LAYERS
"""The most entries that all steps of one expression may build together."""
_LONGEST_PERIOD = 16

Value = int | list[int]


class PatternError(ValueError):
    """The text is no pattern expression, or too large a one."""


def parse_pattern(text: str) -> Value:
    """Work out an expression of whole numbers, lists of them, `+`, `*` and parentheses."""
    if len(text) > 4 * MAX_LAYERS:
        raise PatternError(f"it is longer than any pattern of {MAX_LAYERS:,} entries need be")
    parser = _Parser(text)
    value = parser.sum(depth=0)
    parser.expect("")
    return value


def pattern_text(entries: list[int]) -> str:
    """The shortest list arithmetic of runs, or of runs around one repeated part."""

    def runs(part: list[int]) -> list[str]:
        counted = [(entry, len(list(run))) for entry, run in itertools.groupby(part)]
        return [f"[{entry}]*{count}" if count > 1 else f"[{entry}]" for entry, count in counted]

    forms = [runs(entries)]
    for start, period in itertools.product(range(_LONGEST_PERIOD), range(2, _LONGEST_PERIOD + 1)):
        part, end = entries[start : start + period], start + period
        while part and entries[end : end + period] == part:
            end += period
        if (times := (end - start) // period) > 1:
            repeated = f"[{','.join(map(str, part))}]*{times}"
            forms.append([*runs(entries[:start]), repeated, *runs(entries[end:])])
    return min(map("+".join, forms), key=len) or "[]"


class _Parser:
    def __init__(self, text: str) -> None:
        self.pending = ["", *reversed(re.findall(r"[0-9]{1,9}|\S", text))]
        self.work = 0

    def take(self, token: str) -> bool:
        if found := self.pending[-1] == token:
            self.pending.pop()
        return found

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise self.unexpected(repr(token) if token else "the end")

    def unexpected(self, wanted: str) -> PatternError:
        found = repr(self.pending[-1]) if self.pending[-1] else "the end"
        return PatternError(f"expected {wanted}, but found {found}")

    def spend(self, entries: int) -> None:
        self.work += entries
        if entries > MAX_LAYERS or self.work > _MAX_WORK:
            raise PatternError(f"it grows past the limit of {MAX_LAYERS:,} entries")

    def sum(self, depth: int) -> Value:
        if depth > MAX_DEPTH:
            raise PatternError(f"it nests deeper than {MAX_DEPTH} levels")
        total = self.product(depth)
        while self.take("+"):
            match total, self.product(depth):
                case int(left), int(right):
                    total = left + right
                case list(head), list(tail):
                    self.spend(len(tail))
                    head += tail
                    if len(head) > MAX_LAYERS:
                        self.spend(len(head))
                case _:
                    raise PatternError("it adds a number to a list")
        return total

    def product(self, depth: int) -> Value:
        total = self.atom(depth)
        while self.take("*"):
            match total, self.atom(depth):
                case int(left), int(right):
                    total = left * right
                    if total > 10**9:
                        raise PatternError("a number in it grows past 10^9")
                case (list(entries), int(times)) | (int(times), list(entries)):
                    self.spend(len(entries) * times)
                    total = entries * times
                case _:
                    raise PatternError("it multiplies two lists")
        return total

    def atom(self, depth: int) -> Value:
        if self.take("("):
            value = self.sum(depth + 1)
            self.expect(")")
            return value
        if self.take("["):
            return self.entries(depth + 1)
        if not (self.pending[-1].isascii() and self.pending[-1].isdigit()):
            raise self.unexpected("a number, a list or '('")
        return int(self.pending.pop())

    def entries(self, depth: int) -> list[int]:
        entries = []
        while not self.take("]"):
            entry = self.sum(depth)
            if not isinstance(entry, int):
                raise PatternError("it has a list inside a list")
            entries.append(entry)
            if not self.take(","):
                self.expect("]")
                break
        self.spend(len(entries))
        return entries
