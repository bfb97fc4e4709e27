"""What `echo` and `printf` print."""

import re

from moeconf.syntax.shell.escapes import AS_IN_C, AS_IN_ECHO, unescaped, with_backslashes
from moeconf.syntax.shell.expansion import Expander
from moeconf.syntax.shell.values import (
    NEWLINE,
    NotKnown,
    Piece,
    Value,
    causes_of,
    is_stretch,
    joined,
    known,
    literal,
    location_of,
    matches_in,
    may_split,
    searchable,
)

_TEMPLATE_PART = r"%[-+ 0#]*+\d*+(?:\.\d*+)?.?|[^%]++"
_CONVERSION = re.compile(r"%[-+ 0]?\d{0,3}(\.\d{1,3})?s|%[-+ 0]?\d{0,3}[di]")
_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,17}|")


def echo(shell: Expander, words: list[Value]) -> Value:
    has_escapes, ends_the_line = None, True
    while words and re.fullmatch("-[neE]+", letters := searchable(words[0])):
        words, ends_the_line = words[1:], ends_the_line and "n" not in letters
        if last := letters.replace("n", "")[1:][-1:]:
            has_escapes = last == "e"
    text = joined(words)
    if has_escapes is None and "\\" in searchable(text):
        has_escapes = shell.state.is_on("xpg_echo")
    if has_escapes:
        text = unescaped(text, AS_IN_ECHO)
    return text + NEWLINE if ends_the_line else text


def printf(shell: Expander, words: list[Value]) -> Value:
    if not words:
        raise NotKnown
    known(words[0])
    template, waiting = matches_in(words[0], _TEMPLATE_PART), words[:0:-1]
    if causes := causes_of(*filter(may_split, waiting)):
        _require_one_word_a_round(template, waiting, NotKnown(causes))
    pieces: list[Piece] = []
    while True:
        left = len(waiting)
        shell.spend(len(template) + len(searchable(words[0])) / 200)
        for part in template:
            text = searchable(part)
            if text == "%%":
                pieces += literal("%")
            elif text.startswith("%"):
                pieces += _converted(text, waiting.pop() if waiting else ())
            else:
                pieces += unescaped(part, AS_IN_C)
        if len(waiting) in (0, left):
            return tuple(pieces)


def _require_one_word_a_round(template: list[Value], words: list[Value], error: NotKnown) -> None:
    """Where the number of words is unknown, only a format that lists them can be followed."""
    text = "".join(map(searchable, template))
    if not re.fullmatch(r"(\s|\\n)*%[sq](\s|\\n)*", text) and (
        text.count("%") > 1 or any(map(is_stretch, words))
    ):
        raise error


def _converted(conversion: str, word: Value) -> Value:
    if conversion == "%s":
        return word
    if conversion == "%q":
        return with_backslashes(word)
    if conversion == "%b":
        return unescaped(word, AS_IN_ECHO)
    text = known(word)
    if not _CONVERSION.fullmatch(conversion) or not text.isascii():
        raise NotKnown
    if conversion.endswith("s"):
        return literal(conversion % text, location_of(word))
    if not _DECIMAL.fullmatch(text):
        raise NotKnown
    return literal(conversion % int(text or 0), location_of(word))
