"""Assignments, and the built-in commands that change what the shell remembers."""

import os
import re
from collections.abc import Callable

from moeconf.syntax.shell.expansion import Expander, next_index, stands_for_many
from moeconf.syntax.shell.patterns import brace_expanded
from moeconf.syntax.shell.state import as_array
from moeconf.syntax.shell.tokens import Parts, Token
from moeconf.syntax.shell.utilities import absolute, printf
from moeconf.syntax.shell.values import (
    NotKnown,
    Piece,
    Text,
    Truth,
    Value,
    causes_of,
    joined,
    known,
    literal,
    searchable,
    split_once,
    unknown,
)

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(?:\[(.*?)\])?(\+?)=", re.A | re.S)
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_KEYED = re.compile(r"\[(.*?)\]=", re.S)


def _around_equals(parts: Parts) -> tuple[Parts, Parts]:
    for index, part in enumerate(parts):
        if isinstance(part, Piece) and part.mode == "plain" and "=" in searchable([part]):
            left, right = split_once((part,), "=")
            return (*parts[:index], *left), (*right, *parts[index + 1 :])
    return parts, ()


def assign(shell: Expander, token: Token, declare: Callable[[str], None] | None = None) -> None:
    """Carry out `name=value`, `name[key]=value` or `name=(elements)`, or the same with `+=`."""
    if token.inner is None:
        left, right = _around_equals(token.parts)
        _assign_text(shell, shell.value(left) + literal("=") + shell.value(right), declare)
        return
    name, append = token.text.rstrip("+="), "+" in token.text
    elements: list[tuple[Value | None, Value]] = []
    for word in token.inner:
        if _KEYED.match(word.text):
            left, right = _around_equals(word.parts)
            key = Text(shell.value(left))
            elements.append((key.slice(1, len(key.text) - 1), shell.value(right)))
        else:
            elements += [(None, field) for field in shell.fields(word.parts)]
    if declare:
        declare(name)
    array = dict(as_array(shell.get(name))) if append else {}
    for subscript, value in elements:
        if subscript is not None:
            shell.set(name, array)
            shell.set_element(name, subscript, value)
            array = dict(as_array(shell.get(name)))
        elif stands_for_many(value):
            array[next_index(array)] = tuple(piece._replace(splits="always") for piece in value)
        else:
            array[next_index(array)] = value
    shell.set(name, array)


def _assign_text(shell: Expander, word: Value, declare: Callable[[str], None] | None) -> None:
    text = Text(word)
    if not (match := ASSIGNMENT.match(text.text)):
        if declare and text.text.isidentifier():
            declare(text.text)
        return
    if declare:
        declare(match[1])
    if match[2] is None:
        shell.set(match[1], text.slice(match.end()), bool(match[3]))
    else:
        shell.set_element(
            match[1], text.slice(*match.span(2)), text.slice(match.end()), bool(match[3])
        )


def declare_all(shell: Expander, command: str, tokens: list[Token]) -> None:
    options = "".join(token.text for token in tokens if token.text.startswith("-"))

    def declare(name: str) -> None:
        state = shell.state
        shell.steps.spend(len(state.exported) / 500, shell.location)
        local = command not in ("export", "readonly") and "g" not in options
        if local and state.shadowed is not None and name not in state.shadowed:
            state.shadowed[name] = state.variables.get(name, ...)
            state.variables[name] = None
        if command == "export" and "n" in options:
            state.exported -= {name}
        elif command == "export" or "x" in options:
            state.exported |= {name}
        if "A" in options:
            state.associative |= {name}
        if "i" in options:
            state.integers |= {name}
        if {"a", "A"} & {*options}:
            state.variables[name] = as_array(state.variables.get(name))

    for token in tokens if not {*options} & {*"fFp"} else ():
        # Braces make ordinary words of an assignment, which are then split.
        if ASSIGNMENT.match(token.text) and not [*brace_expanded(token.parts, shell.steps)][1:]:
            assign(shell, token, declare)
            if "n" in options and command != "export":  # a reference to another variable
                name = token.text.partition("=")[0]
                shell.set(name, unknown(f"${name}", token.location))
        else:
            for word in shell.fields(token.parts):
                _assign_text(shell, word, declare)


def _unset(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    for text in map(searchable, words) if "-f" not in map(searchable, words) else ():
        name, _, subscript = text.removesuffix("]").partition("[")
        array = as_array(shell.get(name))
        if subscript and name.isidentifier():
            key = shell.key(name, literal(subscript), array)
            shell.set(name, {index: value for index, value in array.items() if index != key})
        elif name.isidentifier():
            shell.state.variables[name] = None
            shell.state.exported -= {name}
    return True


def _set(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    texts = list(map(searchable, words))
    for index, text in enumerate(texts):
        if text == "allexport" or re.fullmatch("[-+][b-z]*a[a-z]*", text):
            shell.state.export_all = texts[index - (text == "allexport")].startswith("-")
        elif text == "--" or not (text.startswith(("-", "+")) or index):
            shell.state.arguments = tuple(words[index + (text == "--") :])
            break
    return True


def _shift(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    count, arguments = shell.calculate(words[0]) if words else 1, shell.state.arguments
    shell.steps.spend(len(arguments) / 100, shell.location)
    if causes := causes_of(*filter(stands_for_many, arguments[:count])):
        shell.state.arguments = ((Piece("$@", shell.location, causes, "always"),),)
    elif 0 <= count <= len(arguments):
        shell.state.arguments = arguments[count:]
    return causes or 0 <= count <= len(arguments)


def _cd(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    paths = [word for word in words if not re.fullmatch("-[-LP]", searchable(word))]
    before = shell.state.folder or literal(os.getcwd())
    if not paths or searchable(paths[0]) == "-":
        name = "OLDPWD" if paths else "HOME"
        paths = [as_array(shell.get(name)).get(0) or unknown(f"${name}", None, (name,))]
    try:
        shell.state.folder = literal(absolute(shell, known(paths[0])))
        shell.steps.spend(len(known(shell.state.folder)) / 200, shell.location)
    except NotKnown as error:
        shell.state.folder = (Piece("$PWD", shell.location, error.causes),)
    shell.state.variables["OLDPWD"] = before
    return True


def _pushd(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    stack = as_array(shell.state.variables.get("DIRSTACK"))
    shell.set("DIRSTACK", stack | {len(stack): shell.state.folder or literal(os.getcwd())})
    return _cd(shell, words, given)


def _popd(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    stack = dict(as_array(shell.state.variables.get("DIRSTACK")))
    folders = [stack.popitem()[1]] if stack else []
    shell.set("DIRSTACK", stack)
    return bool(folders) and _cd(shell, folders, given)


def _let(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    results = [shell.number(word) for word in words]
    return bool(results) and known(results[-1]) != "0"


def _read(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    """Only a single line, or all of a here-document, is followed."""
    options, names = "", list[str]()
    texts = iter(map(searchable, words))
    for text in texts:
        if not text.startswith("-"):
            names += [text] * text.isidentifier()
            continue
        options += text
        if text[-1] in "dnNptu" and next(texts, ""):
            options += "?"
    lines = Text(given or ())
    line = lines.text.strip() if "d" in options else lines.text.partition("\n")[0]
    start = lines.text.find(line)
    value = lines.slice(start, start + len(line))
    fields = shell.split([piece._replace(mode="expanded") for piece in value])
    if given is None or causes_of(*filter(stands_for_many, fields)) or "?" in options:
        for name in names or ["REPLY"]:
            causes = causes_of(value)
            many = (Piece(f"${{{name}[@]}}", shell.location, causes or (name,), "always"),)
            one = unknown(f"${name}", shell.location, causes)
            shell.set(name, {0: many} if "a" in options else one)
        return causes_of(value) or ("read",)
    for index, name in enumerate(names):
        rest = fields[index:] if name == names[-1] else fields[index : index + 1]
        shell.set(
            name,
            dict(enumerate(fields)) if "a" in options else joined(rest, shell.separators()[:1]),
        )
    return ("read",)


def _mapfile(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    name = searchable(words[-1]) if words else "MAPFILE"
    shell.set(name, {0: (Piece(f"${{{name}[@]}}", shell.location, ("mapfile",), "always"),)})
    return True


def _getopts(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    """Options are followed where each is a word of its own."""
    if len(words) < 2:
        return False
    letters, name = known(words[0]), known(words[1])
    index = shell.calculate(as_array(shell.state.variables.get("OPTIND")).get(0, literal(1)))
    arguments = words[2:] or list(shell.state.arguments)
    option, value, *_ = [*arguments[max(index - 1, 0) :], (), ()]
    text = searchable(option)
    if not causes_of(option) and not re.match("-[^-]", text):
        shell.set("OPTIND", literal(index + (text == "--")))
        return False
    if causes_of(option) or len(text) > 2:
        for target in (name, "OPTARG", "OPTIND"):
            shell.set(target, unknown(f"${target}", shell.location, causes_of(option)))
        return causes_of(option) or ("getopts",)
    shell.set(name, literal(text[1] if text[1] in letters else "?"))
    shell.set("OPTARG", value if f"{text[1]}:" in letters else None)
    shell.set("OPTIND", literal(index + 1 + (f"{text[1]}:" in letters)))
    return True


def print_to_variable(shell: Expander, words: list[Value]) -> Truth:
    """`printf -v`."""
    try:
        value = printf(shell, words[1:], None)
    except NotKnown as error:
        value = unknown("$(printf ...)", shell.location, error.causes)
    _assign_text(shell, words[0] + literal("=") + value, None)
    return True


def _succeed(shell: Expander, words: list[Value], given: Value | None) -> Truth:
    return True


BUILTINS: dict[str, Callable[[Expander, list[Value], Value | None], Truth]] = {
    "unset": _unset,
    "set": _set,
    "shift": _shift,
    "cd": _cd,
    "pushd": _pushd,
    "popd": _popd,
    "let": _let,
    "read": _read,
    "mapfile": _mapfile,
    "readarray": _mapfile,
    "getopts": _getopts,
    "false": lambda *_: False,
    **dict.fromkeys([":", "true", "trap", "shopt", "ulimit", "umask", "mkdir", "sleep"], _succeed),
}
