"""`read` and `mapfile`."""

import re

from moeconf.syntax.commands import Causes
from moeconf.syntax.shell import arrays
from moeconf.syntax.shell.arguments import Arguments, parsed
from moeconf.syntax.shell.assignments import assign_to
from moeconf.syntax.shell.expansion import Expander, field_separator
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Status,
    Text,
    Value,
    causes_of,
    is_stretch,
    known,
    literal,
    matches_in,
    may_split,
    searchable,
    text_of,
    unknown,
    unknown_words,
    without,
)
from moeconf.syntax.shell.variables import BLANKS, NAME


def read(shell: Expander, words: list[Value]) -> Status:
    try:
        return _read(shell, parsed(words, "rse", "adptu"))
    except NotKnown as error:
        return _lose(shell, words, "REPLY", error.causes)


def _lose(shell: Expander, words: list[Value], default: str, causes: Causes) -> Status:
    """Any of the words may name a variable that the command fills."""
    shell.streams.lose_input()
    names = [word for word in words if NAME.fullmatch(searchable(word).replace(HOLE, "x"))]
    for name in [*names, literal(default)]:
        if causes_of(name):
            shell.forget(searchable(name).replace(HOLE, "*"), causes)
        elif isinstance(shell.get(text_of(name)), dict):
            shell.set(text_of(name), shell.unknown_array(text_of(name), causes))
        else:
            shell.set(text_of(name), unknown(f"${text_of(name)}", shell.location, causes))
    return causes


def _read(shell: Expander, given: Arguments) -> Status:
    if given.text("t", "1") == "0" or HOLE in (separators := shell.separators()):
        raise NotKnown
    line, status = _next_line(shell, given)
    if not given.has("r") and "\\" in searchable(line):
        if re.search(rf"\\([\\\n{re.escape(separators)}]|\Z)", searchable(line)):
            raise NotKnown
        line = without(line, r"\\")
    if given.has("a"):
        fields = _fields(line, separators, most=None)
        shell.spend(len(fields) / 5)
        shell.set(given.text("a", ""), dict(enumerate(fields)))
    elif given.operands:
        fields = _fields(line, separators, most=len(given.operands))
        is_open = bool(fields) and is_stretch(fields[-1])
        rest = unknown("$(read)", shell.location, causes_of(line)) if is_open else ()
        for index, name in enumerate(given.operands):
            assign_to(shell, name, arrays.as_single(fields[index]) if fields[index:] else rest)
    else:
        shell.set("REPLY", line)
    return status


def _next_line(shell: Expander, given: Arguments) -> tuple[Value, Status]:
    """An unknown part of a line is taken to hold no line break, unless it is all of the line."""
    descriptor, end = given.number("u", 0), given.text("d", "\n")[:1]
    text = Text(shell.streams.unread(descriptor))
    shell.spend(len(text.pieces) / 20)
    at = text.text.find(end) if end else -1
    line = text.slice(0, at if at >= 0 else None)
    if end and causes_of(line) and (at < 0 or searchable(line) == HOLE):
        shell.streams.leave(unknown("$(cat)", None, causes_of(line)), descriptor)
        return _perhaps_empty(line), causes_of(line) if at < 0 else 0
    shell.streams.leave(text.slice(at + 1) if at >= 0 else (), descriptor)
    return line, 0 if at >= 0 else 1


def _perhaps_empty(line: Value) -> Value:
    return tuple(piece._replace(is_filled=False) if piece.unknown else piece for piece in line)


def _fields(line: Value, separators: str, most: int | None) -> list[Value]:
    """The last of `most` fields takes the rest. One that may be several ends the list."""
    text = Text(piece.in_mode("expanded") for piece in line)
    blanks = "".join(blank for blank in BLANKS if blank in separators)
    start, end = len(text.text) - len(text.text.lstrip(blanks)), len(text.text.rstrip(blanks))
    separator, fields = re.compile(field_separator(separators)), list[Value]()
    while start < end:
        match = separator.search(text.text, start, end)
        field = text.slice(start, match.start() if match else end)
        if len(fields) + 1 == most:
            return [*fields, field if match and match.end() == end else text.slice(start, end)]
        if separators and may_split(field) and (most or searchable(field) == HOLE):
            stretch = unknown_words(text_of(field), field[0].location, causes_of(field))
            fields.append(stretch if most else arrays.as_stretch(field))
            if most:
                return fields
        else:
            fields.append(field)
        start = match.end() if match else end
    return fields


def mapfile(shell: Expander, words: list[Value]) -> Status:
    try:
        given = parsed(words, "t", "du")
        name = known(given.operands[0]) if given.operands else "MAPFILE"
        descriptor, end = given.number("u", 0), re.escape(given.text("d", "\n")[:1] or HOLE)
        text = shell.streams.unread(descriptor)
        known(text)
    except NotKnown as error:
        _lose(shell, words, "MAPFILE", error.causes)
        if words and NAME.fullmatch(name := searchable(words[-1])):
            shell.set(name, shell.unknown_array(name, error.causes))
        return UNMODELLED
    shell.streams.leave((), descriptor)
    lines = matches_in(text, f"[^{end}]*+{end}|[^{end}]++")
    shell.spend(len(lines) / 5)
    if given.has("t"):
        lines = [without(line, end) for line in lines]
    shell.set(name, dict(enumerate(lines)))
    return 0
