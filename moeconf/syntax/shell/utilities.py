"""What the commands print whose output follows from their arguments alone."""

import os
import re
from collections.abc import Callable

from moeconf.syntax.shell.expansion import Expander
from moeconf.syntax.shell.tokens import unescaped
from moeconf.syntax.shell.values import (
    NotKnown,
    Piece,
    Value,
    joined,
    known,
    literal,
    searchable,
)

_NEWLINE = literal("\n")
_CONVERSION = re.compile(r"(%-?\d{0,3}[a-zA-Z%]|%)")


def absolute(shell: Expander, path: str) -> str:
    folder = "" if os.path.isabs(path) else known(shell.state.folder or ())
    return os.path.abspath(os.path.join(folder, path))


def _operands(words: list[Value], options: tuple[str, ...] = ()) -> list[str]:
    texts = [text for text in map(known, words) if text not in ("--", *options)]
    if not texts or any(re.match("-[^0-9]", text) for text in texts):
        raise NotKnown(())
    return texts


def _echo(shell: Expander, words: list[Value], given: Value | None) -> Value:
    options = ""
    while words and re.fullmatch("-[neE]+", searchable(words[0])):
        options, words = options + searchable(words[0]), words[1:]
    value = joined(words)
    if "e" in options:
        value = tuple(piece._replace(text=unescaped(piece.text)) for piece in value)
    return value + _NEWLINE * ("n" not in options)


def printf(shell: Expander, words: list[Value], given: Value | None) -> Value:
    words = words[bool(words) and searchable(words[0]) == "--" :]
    if not words:
        raise NotKnown(())
    template, rest = _CONVERSION.split(known(words[0])), words[:0:-1]
    pieces: list[Piece] = []
    while True:
        left = len(rest)
        shell.steps.spend(len(template) + len(known(words[0])) / 200, shell.location)
        for index, part in enumerate(template):
            if not index % 2 or part == "%%":
                pieces += literal("%" if index % 2 else unescaped(part))
                continue
            value = rest.pop() if rest else ()
            if part == "%s":
                pieces += value
            elif part[-1] == "s" or (
                part[-1] == "d" and re.fullmatch(r"0|-?[1-9][0-9]{0,18}", known(value))
            ):
                pieces += literal(part % (known(value) if part[-1] == "s" else int(known(value))))
            else:
                raise NotKnown(())
        if len(rest) in (0, left):
            return tuple(pieces)


def _dirname(shell: Expander, words: list[Value], given: Value | None) -> Value:
    path = _operands(words)[0]
    return literal(os.path.dirname(path.rstrip("/") or path[:1]) or ".") + _NEWLINE


def _basename(shell: Expander, words: list[Value], given: Value | None) -> Value:
    path, *suffix = _operands(words)
    name = os.path.basename(path.rstrip("/")) or path[:1]
    return literal(name.removesuffix("".join(suffix)) or name) + _NEWLINE


def _realpath(shell: Expander, words: list[Value], given: Value | None) -> Value:
    path = absolute(shell, _operands(words, ("-f", "-e", "-m"))[0])
    shell.steps.spend(len(path) / 20, shell.location)
    return literal(os.path.realpath(path)) + _NEWLINE


def _readlink(shell: Expander, words: list[Value], given: Value | None) -> Value:
    if len(words) < 2:
        raise NotKnown(())
    return _realpath(shell, words, given)


def _pwd(shell: Expander, words: list[Value], given: Value | None) -> Value:
    folder = shell.state.folder or literal(os.getcwd())
    return _realpath(shell, [folder], None) if "-P" in map(searchable, words) else folder + _NEWLINE


def _seq(shell: Expander, words: list[Value], given: Value | None) -> Value:
    texts = _operands(words)
    if len(texts) > 3 or not all(re.fullmatch("-?[0-9]{1,18}", text) for text in texts):
        raise NotKnown(())
    *before, last = map(int, texts)
    first, stride = [*before, 1, 1][:2]
    numbers = range(first, last + (1 if stride > 0 else -1), stride or 1)
    shell.steps.spend(len(numbers), shell.location)
    return literal("".join(f"{number}\n" for number in numbers))


def _expr(shell: Expander, words: list[Value], given: Value | None) -> Value:
    if not all(re.fullmatch(r"0|-?[1-9][0-9]*|[-+*/%()]", known(word)) for word in words):
        raise NotKnown(())
    return shell.number(joined(words)) + _NEWLINE


def _cat(shell: Expander, words: list[Value], given: Value | None) -> Value:
    if words or given is None:
        raise NotKnown(())
    return given


def _tr(shell: Expander, words: list[Value], given: Value | None) -> Value:
    cases = {"[:upper:]": str.upper, "A-Z": str.upper, "[:lower:]": str.lower, "a-z": str.lower}
    texts = [unescaped(known(word)) for word in words]
    if given is None or len(texts) != 2:
        raise NotKnown(())
    if {*texts} <= cases.keys() and cases[texts[0]] != cases[texts[1]]:
        return literal(cases[texts[1]](known(given)))
    if len(texts[1]) != 1 or (len(texts[0]) != 1 and texts[0] != "-d"):
        raise NotKnown(())
    old, new = (texts[1], "") if texts[0] == "-d" else texts
    return literal(known(given).replace(old, new))


UTILITIES: dict[str, Callable[[Expander, list[Value], Value | None], Value]] = {
    "echo": _echo,
    "printf": printf,
    "dirname": _dirname,
    "basename": _basename,
    "realpath": _realpath,
    "readlink": _readlink,
    "pwd": _pwd,
    "seq": _seq,
    "expr": _expr,
    "cat": _cat,
    "tr": _tr,
}
"""Each takes the arguments and the standard input. Any use but a plain one raises NotKnown."""
