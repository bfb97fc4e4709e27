"""The commands that `xargs` makes of its input."""

import re

from moeconf.syntax.shell.arguments import Arguments, parsed
from moeconf.syntax.shell.expansion import Expander
from moeconf.syntax.shell.values import (
    NotKnown,
    Piece,
    Text,
    Value,
    joined,
    known,
    literal,
    matches_in,
    rewritten,
    searchable,
    unknown,
    unknown_words,
)

_QUOTED = r"""'[^'\n]*+'|"[^"\n]*+"|\\[\s\S]"""


def commands(shell: Expander, words: list[Value]) -> list[list[Value]]:
    """Where the input is unknown, one command stands for all."""
    given = parsed(words, "0rt", "dnILP")
    command, marker = given.operands or [literal("echo")], given.text("I", "")
    try:
        items = _items(shell.streams.read_all(), given)
    except NotKnown as error:
        if marker:
            return [_filled(command, marker, unknown(marker, shell.location, error.causes))]
        return [[*command, unknown_words("$(cat)", shell.location, error.causes)]]
    shell.spend(len(items) * (1 + len(command)) / 5)
    if marker:
        return [_filled(command, marker, item) for item in items]
    if not items:
        return [] if given.has("r") else [command]
    size = given.number("n", len(items)) or 1
    return [command + items[start : start + size] for start in range(0, len(items), size)]


def _items(text: Value, given: Arguments) -> list[Value]:
    plain = known(text)
    if given.has("0") or (given.has("L") and not given.has("I")):
        raise NotKnown
    if given.has("d"):
        delimiter = re.escape(given.text("d", "").replace("\\n", "\n"))
        if len(delimiter.lstrip("\\")) != 1:
            raise NotKnown
        return matches_in(text, f"[^{delimiter}]++|(?:^|(?<={delimiter}))(?={delimiter})")
    if re.search(r"""['"\\]""", re.sub(_QUOTED, "", plain)):  # xargs stops at an open quote
        raise NotKnown
    rest = r"[^\n]" if given.has("I") else r"[^ \t\n]"
    items = matches_in(text, rf"(?![ \t\n])(?:{_QUOTED}|{rest})++")
    return [rewritten(item, _QUOTED, _unquoted) for item in items]


def _unquoted(match: re.Match[str]) -> str:
    return match[0][1:] if match[0][0] == "\\" else match[0][1:-1]


def _filled(command: list[Value], marker: str, item: Value) -> list[Value]:
    return [command[0], *(_with_item(word, marker, item) for word in command[1:])]


def _with_item(word: Value, marker: str, item: Value) -> Value:
    text, start = Text(word), 0
    pieces: list[Piece] = []
    for match in re.finditer(re.escape(marker), searchable(word)):
        pieces += [*text.slice(start, match.start()), *(each.in_mode("quoted") for each in item)]
        start = match.end()
    return joined([tuple(pieces), text.slice(start)], "") if pieces else word
