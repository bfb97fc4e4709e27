"""Bash's integer arithmetic."""

import itertools
import operator
import re
from collections.abc import Callable

from moeconf.syntax.shell.values import HOLE, NotKnown

_TOKEN = re.compile(
    r"\d[\w#]*+|\w++(?:\[[^\]\[]*+\])?|(?<![\w\])])(?:\+\+|--)(?=[A-Za-z_])"
    r"|(?:\+\+|--)(?!\s*+[\w(])|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=|<<|>>|\S"
)


class BadExpression(NotKnown):
    """Bash reports an error for it."""


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError(exponent)
    return pow(base, exponent, 2**64)


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
    {"**": _power},
]
_BINARY = {sign: (rank, do) for rank, level in enumerate(_LEVELS) for sign, do in level.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}
_ASSIGNMENT = re.compile(r"(<<|>>|[-+*/%&|^]|)=")


def _wrapped(number: int) -> int:
    """As a signed integer of 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    if "_" in token or not token.isascii():
        raise ValueError(token)
    if base:
        return int(digits, int(base))
    if token[:2] in ("0x", "0X"):
        return int(digits, 16)
    return int(digits, 8 if token.startswith("0") else 10)


def assigned_in(text: str) -> list[str]:
    """The variables that an expression may change."""
    tokens = _TOKEN.findall(text.replace(HOLE, "0"))
    pairs = list(itertools.pairwise(tokens))
    names = [name for name, sign in pairs if sign in ("++", "--") or _ASSIGNMENT.fullmatch(sign)]
    names += [name for sign, name in pairs if sign in ("++", "--")]
    names = [name.partition("[")[0] for name in names]
    return [name for name in names if name.isidentifier()]


class Calculation:
    """One expression. Where bash would stop with an error, the result is unknown."""

    def __init__(
        self, text: str, get: Callable[[str], int], store: Callable[[str, int], None]
    ) -> None:
        self.text, self.get, self.store = text, get, store
        self.tokens = ["", "", *reversed(_TOKEN.findall(text))]
        self.skipping = False

    def result(self) -> int:
        try:
            value = self._sequence() if self.tokens[-1] else 0
            self._expect("")
        except (ValueError, IndexError, ZeroDivisionError):
            raise BadExpression from None
        return value

    def _sequence(self) -> int:
        value = self._assignment()
        while self._skip(","):
            value = self._assignment()
        return value

    def _assignment(self) -> int:
        if sign := _ASSIGNMENT.fullmatch(self.tokens[-2]):
            name, _ = self.tokens.pop(), self.tokens.pop()
            before = self._variable(name) if sign[1] else 0
            value = self._assignment()
            return self._store(name, self._apply(sign[1], before, value) if sign[1] else value)
        condition = self._binary(0)
        if not self._skip("?"):
            return condition
        chosen = self._only_if(bool(condition), self._sequence)
        self._expect(":")
        other = self._only_if(not condition, self._assignment)
        return chosen if condition else other

    def _binary(self, lowest: int) -> int:
        left = self._unary()
        while self.tokens[-1] in _BINARY and _BINARY[self.tokens[-1]][0] >= lowest:
            sign = self.tokens.pop()
            needed = {"&&": bool(left), "||": not left}.get(sign, True)
            rank = _BINARY[sign][0]
            right = self._only_if(needed, self._binary, rank if sign == "**" else rank + 1)
            left = self._apply(sign, left, right)
        return left

    def _unary(self) -> int:
        token = self.tokens.pop()
        if token in _UNARY:
            return int(_UNARY[token](self._unary()))
        if token in ("++", "--"):
            name = self.tokens.pop()
            return self._store(name, self._apply(token[0], self._variable(name), 1))
        if token == "(":
            value = self._sequence()
            self._expect(")")
            return value
        if token[:1].isdigit():
            return _wrapped(_number(token))
        value = self._variable(token)
        if self.tokens[-1] in ("++", "--"):
            self._store(token, self._apply(self.tokens.pop()[0], value, 1))
        return value

    def _variable(self, name: str) -> int:
        if not name.partition("[")[0].isidentifier():
            raise ValueError(name)
        return 0 if self.skipping else self.get(name)

    def _store(self, name: str, value: int) -> int:
        if not self.skipping:
            self.store(name, value)
        return value

    def _apply(self, sign: str, left: int, right: int) -> int:
        return 0 if self.skipping else _wrapped(_BINARY[sign][1](left, right))

    def _only_if(self, needed: bool, parse: Callable[..., int], *arguments: int) -> int:
        before, self.skipping = self.skipping, self.skipping or not needed
        value = parse(*arguments)
        self.skipping = before
        return value

    def _skip(self, token: str) -> bool:
        return self.tokens[-1] == token and self.tokens.pop() == token

    def _expect(self, token: str) -> None:
        if not self._skip(token):
            raise ValueError(token)
