"""Backslash escapes, which `$'...'`, `printf` and `echo -e` each read a little differently."""

import re

from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Value,
    causes_of,
    literal,
    rewritten,
    searchable,
)

_LETTERS = dict(zip("abeEfnrtv", "\a\b\x1b\x1b\f\n\r\t\v", strict=True))
_COMMON = r"[abeEfnrtvc\\]|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U[0-9a-fA-F]{1,8}"
AS_IN_C = re.compile(rf"""\\({_COMMON}|[0-7]{{1,3}}|['"?])""")
AS_IN_ECHO = re.compile(rf"\\({_COMMON}|0[0-7]{{0,3}})")
_SPECIAL = r"""[ !"$&'()*,;<>?[\\\]^`{|}]|^[#~]|(?<=[:=])~"""
_LAST_ASCII = 127


def unescaped(value: Value, escapes: re.Pattern[str]) -> Value:
    return rewritten(value, escapes, _character)


def _character(escape: re.Match[str]) -> str:
    code = escape[1]
    if code == "c":  # it ends the output, or makes a control character
        raise NotKnown
    if code[0] not in "xuU" and not code.isdigit():
        return _LETTERS.get(code, code)
    number = int(code, 8) if code.isdigit() else int(code[1:], 16)
    if not 0 < number <= _LAST_ASCII:  # it depends on the locale
        raise NotKnown
    return chr(number)


def with_backslashes(value: Value) -> Value:
    """As `printf %q` quotes a word."""
    _require_printable(value)
    if not searchable(value):
        return literal("''")
    return rewritten(_kept_whole(value), _SPECIAL, lambda special: "\\" + special[0])


def in_quotes(value: Value) -> Value:
    """As `${name@Q}` quotes a word."""
    _require_printable(value)
    return literal("'") + rewritten(value, "'", lambda quote: "'\\''") + literal("'")


def _require_printable(value: Value) -> None:
    if not searchable(value).replace(HOLE, "").isprintable():
        raise NotKnown(causes_of(value) or UNMODELLED)


def _kept_whole(value: Value) -> Value:
    is_quoted = [piece.splits == "unquoted" and piece.mode == "quoted" for piece in value]
    return tuple(
        piece._replace(splits="never") if quoted else piece
        for piece, quoted in zip(value, is_quoted, strict=True)
    )
