"""The built-in commands that change what the shell remembers.

One that raises NotKnown has made unknown whatever it may have changed.
"""

import os
import re
from collections.abc import Callable

from moeconf.syntax.shell import assignments, options, reading
from moeconf.syntax.shell.arguments import parsed
from moeconf.syntax.shell.arrays import as_scalar
from moeconf.syntax.shell.expansion import UNMODELLED_OPTION, Expander
from moeconf.syntax.shell.printing import printf
from moeconf.syntax.shell.state import Function
from moeconf.syntax.shell.values import (
    UNMODELLED,
    NotKnown,
    Status,
    Text,
    Value,
    causes_of,
    known,
    literal,
    may_split,
    searchable,
    split_once,
    stands_for_many,
    status_of,
    unknown,
    unknown_word,
    unknown_words,
)
from moeconf.syntax.shell.variables import cause_of

_OPTION_POSITION = "<getopts>"
"""A variable for how far `getopts` has come within a word such as `-abc`."""


def _shift(shell: Expander, words: list[Value]) -> Status:
    arguments = shell.state.arguments
    shell.spend(len(arguments) / 100)
    try:
        count = shell.calculate(words[0]) if words else 1
        if causes := causes_of(*filter(stands_for_many, arguments[:count])):
            raise NotKnown(causes)
    except NotKnown as error:
        shell.state.arguments = (unknown_words("$@", shell.location, error.causes),)
        raise
    if not 0 <= count <= len(arguments):
        return 1
    shell.state.arguments = arguments[count:]
    return 0


def _cd(shell: Expander, words: list[Value]) -> Status:
    """A folder that is not here is entered all the same, but nobody knows the status."""
    paths = [word for word in words if not re.fullmatch("-[-LPen]", searchable(word))]
    before, goes_back = shell.folder(), bool(paths) and searchable(paths[0]) == "-"
    if goes_back or not paths:
        name = "OLDPWD" if goes_back else "HOME"
        paths = [as_scalar(shell.get(name)) or unknown_word(f"${name}", None, (cause_of(name),))]
    path = paths[0] if searchable(paths[0])[:1] in ("/", "\0") else before + literal("/") + paths[0]
    if not causes_of(path):
        resolve = os.path.realpath if "-P" in map(searchable, words) else os.path.normpath
        path = literal(resolve(known(path)))
    shell.spend(len(searchable(path)) / 200 + len(path) / 20)
    shell.state.folder, shell.state.variables["OLDPWD"] = path, before
    shell.state.variables.pop("PWD", None)
    if goes_back:
        shell.streams.write(path + literal("\n"))
    try:
        return status_of(shell.files.kind(path) == "folder")
    except NotKnown as error:
        return error.causes


def _pushd(shell: Expander, words: list[Value]) -> Status:
    shell.streams.write_unknown()
    shell.state.earlier_folders += (shell.folder(),)
    if len(words) != 1 or searchable(words[0]).startswith(("+", "-")):
        return _lose_folders(shell)
    return _cd(shell, words)


def _popd(shell: Expander, words: list[Value]) -> Status:
    state = shell.state
    if not state.earlier_folders:
        return 1
    shell.streams.write_unknown()
    if words:
        return _lose_folders(shell)
    folder, state.earlier_folders = state.earlier_folders[-1], state.earlier_folders[:-1]
    return _cd(shell, [folder])


def _lose_folders(shell: Expander) -> Status:
    state = shell.state
    state.folder = unknown_word("$PWD", shell.location)
    state.earlier_folders = (state.folder,) * len(state.earlier_folders)
    return UNMODELLED


def _let(shell: Expander, words: list[Value]) -> Status:
    results = [shell.number(word) for word in words]
    return status_of(bool(results) and known(results[-1]) != "0")


def _getopts(shell: Expander, words: list[Value]) -> Status:
    if len(words) < 2:
        return 2
    try:
        arguments = words[2:] or list(shell.state.arguments)
        return _next_option(shell, known(words[0]), words[1], arguments)
    except NotKnown as error:
        for name in (words[1], literal("OPTARG"), literal("OPTIND")):
            value = unknown(f"${searchable(name)}", shell.location, error.causes)
            assignments.assign_to(shell, name, value)
        raise


def _next_option(shell: Expander, letters: str, name: Value, arguments: list[Value]) -> Status:
    index = max(shell.calculate(literal("OPTIND")), 1)
    if causes := causes_of(*filter(may_split, arguments[: index + 1])):
        raise NotKnown(causes)
    word = arguments[index - 1] if index <= len(arguments) else ()
    if searchable(word)[:1] in ("-", "\0"):
        known(word)
    text, following = searchable(word), arguments[index : index + 1]
    if not re.match("-.", text) or text == "--":
        shell.set("OPTIND", literal(index + 1 if text == "--" else index))
        assignments.assign_to(shell, name, literal("?"))
        return 1
    position = int(known(as_scalar(shell.state.variables.get(_OPTION_POSITION)) or literal(1)))
    letter, rest = text[position : position + 1], Text(word).slice(position + 1)
    takes_value = f"{letter}:" in letters
    is_faulty = letter in ("", ":") or letter not in letters
    if is_faulty or (takes_value and not rest and not following):
        raise NotKnown
    stays = bool(rest) and not takes_value
    shell.state.variables[_OPTION_POSITION] = literal(position + 1 if stays else 1)
    if takes_value:
        shell.set("OPTARG", rest or following[0])
    else:
        shell.state.variables["OPTARG"] = None
    if not stays:
        shell.set("OPTIND", literal(index + 2 if takes_value and not rest else index + 1))
    assignments.assign_to(shell, name, literal(letter))
    return 0


def _printf(shell: Expander, words: list[Value]) -> Status:
    given = parsed(words, valued="v")
    if not given.has("v") and not shell.streams.is_heard():
        return 0
    try:
        text = printf(shell, given.operands)
    except NotKnown as error:
        text = unknown("$(printf ...)", shell.location, error.causes)
    if given.has("v"):
        assignments.assign_to(shell, given.values("v")[-1], text)
    else:
        shell.streams.write(text)
    return 0


def _trap(shell: Expander, words: list[Value]) -> Status:
    operands = parsed(words).operands
    if not operands:
        raise NotKnown
    handler, *signals = operands if operands[1:] else [(), *operands]
    for signal in map(searchable, signals):
        signal = "EXIT" if signal == "0" else signal.upper().removeprefix("SIG")
        kept = tuple(trap for trap in shell.state.traps if trap[0] != signal)
        is_removed = searchable(handler) in ("", "-")
        shell.state.traps = kept if is_removed else (*kept, (signal, handler))
    return 0


def _alias(shell: Expander, words: list[Value]) -> Status:
    """Whether an alias applies depends on when bash parsed its use, so none is ever removed."""
    definitions = [split_once(word, "=") for word in words if "=" in searchable(word)]
    shell.state.aliases += tuple((searchable(name), text) for name, text in definitions)
    if not words or len(definitions) < len(words):
        raise NotKnown
    return 0


def _type(shell: Expander, words: list[Value]) -> Status:
    """Only a function is surely there."""
    shell.streams.write_unknown()
    texts = list(map(searchable, words))
    names = [text for text in texts if text not in ("-t", "-v", "-V")]
    are_defined = all(isinstance(shell.state.functions.get(name), Function) for name in names)
    return 0 if are_defined else UNMODELLED


def _wait(shell: Expander, words: list[Value]) -> Status:
    for name in parsed(words, "fn", "p").values("p"):
        assignments.assign_to(shell, name, unknown_word("$!", shell.location))
    return UNMODELLED if words else 0


def _change_the_shell(shell: Expander, words: list[Value]) -> Status:
    shell.state.options = {**shell.state.options, UNMODELLED_OPTION: True}
    raise NotKnown


def _ask_the_machine(shell: Expander, words: list[Value]) -> Status:
    raise NotKnown


BUILTINS: dict[str, Callable[[Expander, list[Value]], Status]] = {
    ":": lambda shell, words: 0,
    "true": lambda shell, words: 0,
    "false": lambda shell, words: 1,
    "unset": assignments.unset,
    "set": options.set_command,
    "shopt": options.shopt,
    "read": reading.read,
    "mapfile": reading.mapfile,
    "readarray": reading.mapfile,
    "shift": _shift,
    "cd": _cd,
    "pushd": _pushd,
    "popd": _popd,
    "let": _let,
    "getopts": _getopts,
    "printf": _printf,
    "trap": _trap,
    "alias": _alias,
    "type": _type,
    "wait": _wait,
    **dict.fromkeys(["enable", "fc", "coproc", "setopt", "unsetopt", "emulate"], _change_the_shell),
    **dict.fromkeys(["ulimit", "umask", "unalias", "hash", "dirs", "jobs"], _ask_the_machine),
    **dict.fromkeys(["disown", "times", "caller", "compgen", "history"], _ask_the_machine),
}
