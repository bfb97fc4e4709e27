"""Small programs whose effect follows from their arguments. Any use but a plain one is unknown."""

import os
import re
from collections.abc import Callable

from moeconf.syntax.shell.arguments import parsed
from moeconf.syntax.shell.expansion import Expander
from moeconf.syntax.shell.printing import echo
from moeconf.syntax.shell.values import (
    HOLE,
    NEWLINE,
    NotKnown,
    Status,
    Value,
    joined,
    known,
    literal,
    may_split,
    searchable,
)

_INTEGER = "0|-?[1-9][0-9]{0,17}"


def _one_path(words: list[Value], switches: str = "") -> str:
    operands = parsed(words, switches).operands
    if len(operands) != 1:
        raise NotKnown
    return known(operands[0])


def _dirname(shell: Expander, words: list[Value]) -> Value:
    path = _one_path(words)
    return literal(os.path.dirname(path.rstrip("/") or path[:1]) or ".") + NEWLINE


def _basename(shell: Expander, words: list[Value]) -> Value:
    texts = list(map(known, parsed(words).operands))
    if len(texts) not in (1, 2):
        raise NotKnown
    path, *suffix = texts
    name = os.path.basename(path.rstrip("/")) or path[:1]
    return literal(name.removesuffix("".join(suffix)) or name) + NEWLINE


def _realpath(shell: Expander, words: list[Value]) -> Value:
    path = _one_path(words, "fem")
    if not os.path.isabs(path):
        path = os.path.join(known(shell.folder()), path)
    shell.spend(len(path) / 20)
    return literal(os.path.realpath(path)) + NEWLINE


def _readlink(shell: Expander, words: list[Value]) -> Value:
    if not parsed(words, "fem").options:
        raise NotKnown
    return _realpath(shell, words)


def _pwd(shell: Expander, words: list[Value]) -> Value:
    if parsed(words, "LP").has("P"):
        return _realpath(shell, [shell.folder()])
    return shell.folder() + NEWLINE


def _seq(shell: Expander, words: list[Value]) -> Value:
    count = next((i for i, word in enumerate(words) if re.match("-[0-9]", searchable(word))), None)
    given = parsed(words[:count], valued="s")
    texts = list(map(known, given.operands + words[len(words[:count]) :]))
    if len(texts) not in (1, 2, 3) or not all(re.fullmatch(_INTEGER, text) for text in texts):
        raise NotKnown
    *before, last = map(int, texts)
    first, stride = [*before, 1, 1][:2]
    if stride == 0:
        raise NotKnown
    numbers = range(first, last + (1 if stride > 0 else -1), stride)
    shell.spend(len(numbers))
    return literal(given.text("s", "\n").join(map(str, numbers))) + NEWLINE if numbers else ()


def _expr(shell: Expander, words: list[Value]) -> Status:
    if not words or not all(re.fullmatch(f"{_INTEGER}|[-+*/%()]", known(word)) for word in words):
        raise NotKnown
    number = shell.calculate(joined(words))
    shell.streams.write(literal(number, shell.location) + NEWLINE)
    return 0 if number else 1


def _mktemp(shell: Expander, words: list[Value]) -> Value:
    path = shell.files.new_path("$(mktemp)")
    if any(re.match("-[a-z]*[du]|--d", searchable(word)) for word in words):
        del shell.state.files[shell.files.key(path)]
    return path + NEWLINE


def _mkdir(shell: Expander, words: list[Value]) -> Status:
    given = parsed(words, "p", "m", mixed=True)
    for path in given.operands:
        shell.files.make_folder(shell.files.key(path))
    if not given.has("p"):  # it fails if the folder is there already
        raise NotKnown
    return 0


def _touch(shell: Expander, words: list[Value]) -> Status:
    for path in _paths(words):
        shell.files.open_to_append(shell.files.key(path))
    return 0


def _rm(shell: Expander, words: list[Value]) -> Status:
    if not parsed(words, "f", mixed=True).has("f"):
        raise NotKnown
    for path in _paths(words, "f"):
        shell.files.write(shell.files.key(path), None)
    return 0


def _cp(shell: Expander, words: list[Value]) -> Status:
    paths = _paths(words, "fp")
    if len(paths) != 2 or _may_be_a_folder(shell, paths[1]):
        raise NotKnown
    text = shell.files.read(paths[0])
    shell.files.write(shell.files.key(paths[1]), text)
    return 0


def _may_be_a_folder(shell: Expander, path: Value) -> bool:
    try:
        return shell.files.kind(path) == "folder"
    except NotKnown:
        return not re.search(r"\.\w+\Z", searchable(path))


def _paths(words: list[Value], switches: str = "") -> list[Value]:
    paths = parsed(words, switches, mixed=True).operands
    if any(may_split(path) and searchable(path).endswith(HOLE) for path in paths):
        raise NotKnown
    return paths


def _tee(shell: Expander, words: list[Value]) -> Status:
    given, text = parsed(words, "ai", mixed=True), shell.streams.read_all()
    shell.streams.write(text)
    for path in given.operands:
        with shell.streams.scope():
            shell.streams.redirect(">>" if given.has("a") else ">", path)
            shell.streams.write(text)
    return 0


def _printing(output: Callable[[Expander, list[Value]], Value]) -> "Utility":
    def run(shell: Expander, words: list[Value]) -> Status:
        if shell.streams.is_heard():
            shell.streams.write(output(shell, words))
        return 0

    return run


Utility = Callable[[Expander, list[Value]], Status]
UTILITIES: dict[str, Utility] = {
    "echo": _printing(echo),
    "dirname": _printing(_dirname),
    "basename": _printing(_basename),
    "realpath": _printing(_realpath),
    "readlink": _printing(_readlink),
    "pwd": _printing(_pwd),
    "seq": _printing(_seq),
    "mktemp": _printing(_mktemp),
    "expr": _expr,
    "mkdir": _mkdir,
    "touch": _touch,
    "rm": _rm,
    "cp": _cp,
    "tee": _tee,
    "sleep": lambda shell, words: 0,
}
