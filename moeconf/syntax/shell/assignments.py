"""Assignments, and `export`, `local`, `declare`, `readonly` and `unset`."""

import re
from typing import NamedTuple

from moeconf.syntax.shell import arrays
from moeconf.syntax.shell.arrays import Array, as_array
from moeconf.syntax.shell.braces import brace_expanded
from moeconf.syntax.shell.expansion import Expander
from moeconf.syntax.shell.state import (
    ASSOCIATIVE,
    EXPORTED,
    INTEGER,
    LOWER,
    MAYBE_EXPORTED,
    READ_ONLY,
    REFERENCE,
    UNSURE,
    UPPER,
    Function,
    Hidden,
)
from moeconf.syntax.shell.tokens import Parts, Token
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Piece,
    Status,
    Text,
    Value,
    causes_of,
    known,
    literal,
    searchable,
    split_once,
    stands_for_many,
    unknown,
)
from moeconf.syntax.shell.variables import NAME, name_and_subscript

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(?:\[(.*?)\])?(\+?)=", re.A | re.S)
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_KEYED = re.compile(r"\[(.*?)\]\+?=", re.S)
_OPTIONS = re.compile("[-+][A-Za-z]+|--")
_PLAIN_ATTRIBUTES = (EXPORTED, ASSOCIATIVE, INTEGER, LOWER, UPPER, REFERENCE)


class Element(NamedTuple):
    subscript: Value | None
    value: Value
    append: bool = False


class Assignment(NamedTuple):
    """One word of a declaration, or one assignment, after expansion."""

    word: Value
    """`name`, `name=value` or `name[key]+=value`. Before an array, it ends with the `=`."""
    elements: list[Element] | None = None


def expanded(shell: Expander, token: Token) -> Assignment:
    left, right = _around_equals(token.parts)
    shell.assigning = name_in(token)
    try:
        word = shell.value(left) + literal("=") + shell.value(right)
        if token.inner is None:
            return Assignment(word)
        return Assignment(word, [each for item in token.inner for each in _elements(shell, item)])
    finally:
        shell.assigning = None


def name_in(assignment: Token) -> str:
    return re.split(r"\W", assignment.text, maxsplit=1)[0]


def _around_equals(parts: Parts) -> tuple[Parts, Parts]:
    for index, part in enumerate(parts):
        if isinstance(part, Piece) and part.mode == "plain" and "=" in searchable([part]):
            left, right = split_once((part,), "=")
            return (*parts[:index], *left), (*right, *parts[index + 1 :])
    return parts, ()


def _elements(shell: Expander, token: Token) -> list[Element]:
    if not _KEYED.match(token.text):
        return [Element(None, field) for field in shell.fields(token.parts)]
    left, right = _around_equals(token.parts)
    key = Text(shell.value(left))
    subscript = key.slice(1, key.text.rfind("]"))
    return [Element(subscript, shell.value(right), append=key.text.endswith("+"))]


def assign(shell: Expander, assignment: Assignment) -> None:
    text = Text(assignment.word)
    if not (match := ASSIGNMENT.match(text.text)):
        return
    name, append, value = match[1], bool(match[3]), text.slice(match.end())
    if assignment.elements is not None:
        shell.set(name, _array(shell, name, assignment.elements, append))
    elif match[2] is None:
        shell.set(name, value, append)
    else:
        shell.set_element(name, text.slice(*match.span(2)), value, append)


def assign_to(shell: Expander, reference: Value, value: Value) -> None:
    """Where a command is given the variable's name, as `read` and `printf -v` are."""
    if causes := causes_of(reference):
        shell.forget(_names_like(reference), causes)
    else:
        assign(shell, Assignment(reference + literal("=") + value))


def _names_like(word: Value) -> str:
    return re.split(r"[\[+=]", searchable(word))[0].replace(HOLE, "*")


def _array(shell: Expander, name: str, elements: list[Element], append: bool) -> Array:
    array = dict(as_array(shell.before_appending(name))) if append else {}
    index = arrays.next_index(array)
    try:
        is_associative = shell.state.has(shell.target_of(name), ASSOCIATIVE)
        for subscript, value, adds in elements:
            if subscript is not None:
                key = shell.key(name, subscript, array)
                before = arrays.element(array, key) if adds else None
                shell.spend(len(array) / 100)
                array = shell.with_element(array, key, (before or ()) + value)
                index = key + 1 if isinstance(key, int) else 0
            elif is_associative:
                raise NotKnown(causes_of(value) or UNMODELLED)
            else:
                array[index] = arrays.as_stretch(value) if stands_for_many(value) else value
                index += 1
    except NotKnown as error:
        return shell.unknown_array(name, error.causes)
    return array if is_associative else dict(sorted(array.items()))


def declaration_words(shell: Expander, tokens: list[Token]) -> list[Assignment]:
    """Bash expands all of them before it assigns any."""
    words: list[Assignment] = []
    for token in tokens:
        # Braces make ordinary words of an assignment, which are then split.
        if ASSIGNMENT.match(token.text) and not [*brace_expanded(token.parts, shell.steps)][1:]:
            words.append(expanded(shell, token))
        else:
            words += map(Assignment, shell.fields(token.parts))
    return words


def declare(shell: Expander, command: str, words: list[Assignment]) -> Status:
    given = taken = ""
    while words and _OPTIONS.fullmatch(text := searchable(words[0].word)):
        if text[0] == "-":
            given += text.lstrip("-")
        else:
            taken += text[1:]
        words = words[1:]
    if "f" in given or "F" in given:
        return _declare_functions(shell, command, given, [each.word for each in words])
    if not words or ("p" in given and command != "export"):
        shell.streams.write_unknown()
        return UNMODELLED
    if command == "local" and not shell.state.calls:
        return 1
    if command == "export":
        given, taken = ("", EXPORTED) if "n" in given else (EXPORTED, "")
    if command == "readonly":
        given += READ_ONLY
    is_local = command not in ("export", "readonly") and "g" not in given
    statuses = [_declare_one(shell, each, given, taken, is_local) for each in words]
    return next((status for status in statuses if status != 0), 0)


def _declare_one(shell: Expander, what: Assignment, given: str, taken: str, local: bool) -> Status:
    state, name = shell.state, _names_like(what.word)
    if "*" in name and causes_of(what.word):
        shell.forget(name, causes_of(what.word))
        return UNMODELLED
    if name == "-" and local and state.calls:
        state.calls = (*state.calls[:-1], state.calls[-1]._replace(options=state.options))
        return 0
    if not NAME.fullmatch(name):
        return 1
    if state.has(name, READ_ONLY) and "=" in searchable(what.word):
        return 1
    if local and state.calls and name not in state.calls[-1].hidden:
        state.hide(name, state.saved(name))
        state.variables[name] = None
        state.attributes[name] = re.sub("[^xX]", "", state.attributes.get(name, ""))
    if "g" in given and _lose_hidden(shell, name):
        return 0
    if REFERENCE in given + taken:
        state.take(name, REFERENCE)
    name = shell.target_of(name) if not causes_of(_own_value(shell, name)) else name
    _set_attributes(shell, name, given.replace(REFERENCE, ""), taken)
    if what.elements is None and {*given} & {*"aA"} and "=(" in searchable(what.word):
        shell.set(name, shell.unknown_array(name, UNMODELLED))  # bash parses the text again
    else:
        assign(shell, what)
    for attribute in {*given} & {READ_ONLY, REFERENCE}:
        state.give(name, attribute)
    return 0


def _own_value(shell: Expander, name: str) -> Value:
    return arrays.as_scalar(shell.state.variables.get(name)) or ()


def _set_attributes(shell: Expander, name: str, given: str, taken: str) -> None:
    state = shell.state
    for letter in taken:
        state.take(name, letter)
    if EXPORTED in given + taken:
        state.take(name, MAYBE_EXPORTED)
    for letter in given:
        if letter in (LOWER, UPPER):
            state.take(name, UPPER if letter == LOWER else LOWER)
        if letter in _PLAIN_ATTRIBUTES:
            state.give(name, letter)
        elif letter not in "agrt":
            state.give(name, UNSURE)
    if "a" in given:
        state.variables[name] = as_array(state.variables.get(name))
    elif ASSOCIATIVE in given and not isinstance(state.variables.get(name), dict):
        was_set = state.variables.get(name) is not None
        state.variables[name] = shell.unknown_array(name, UNMODELLED) if was_set else {}


def _lose_hidden(shell: Expander, name: str, innermost: bool = True) -> bool:
    """Whether local variables hide others of this name. Those become unknown."""
    calls = shell.state.calls if innermost else shell.state.calls[:-1]
    levels = [level for level, call in enumerate(calls) if name in call.hidden]
    for level in levels:
        shell.state.hide(name, Hidden(True, unknown(f"${name}", None), UNSURE), level)
    return bool(levels)


def _declare_functions(shell: Expander, command: str, given: str, words: list[Value]) -> Status:
    state = shell.state
    names = list(map(known, words)) or sorted(state.functions)
    if command == "export" or EXPORTED in given:
        state.exported_functions |= {*names}
    elif "F" in given:
        shell.streams.write_unknown()
    elif command != "readonly":
        for name in filter(state.functions.__contains__, names):
            function = state.functions[name]
            if isinstance(function, Function):
                shell.streams.write(function.definition.text() + literal("\n"))
            else:
                shell.streams.write_unknown()
    return 0 if all(isinstance(state.functions.get(n), Function) for n in names) else UNMODELLED


def unset(shell: Expander, words: list[Value]) -> Status:
    options = [text for text in map(searchable, words) if text.startswith("-")]
    state, status = shell.state, 0
    for word in words[len(options) :]:
        name = searchable(word)
        if "-f" in options or (not options and name in state.functions.keys() - state.variables):
            state.functions = {key: each for key, each in state.functions.items() if key != name}
            continue
        try:
            status |= _unset_one(shell, known(word), through_references="-n" not in options)
        except NotKnown as error:
            pattern = "*" if state.has(name, REFERENCE) else _names_like(word)
            shell.forget(pattern, error.causes, may_add=False)
    return status


def _unset_one(shell: Expander, reference: str, through_references: bool) -> int:
    state = shell.state
    name, subscript = name_and_subscript(reference)
    name = shell.target_of(name) if through_references else name
    if state.has(name, READ_ONLY):
        return 1
    if state.has(name, UNSURE):
        raise NotKnown
    if subscript:
        array = as_array(shell.get(name))
        shell.set(name, shell.with_element(array, shell.key(name, subscript, array), None))
        return 0
    is_own = bool(state.calls) and name in state.calls[-1].hidden
    if not is_own and _lose_hidden(shell, name, innermost=False):
        raise NotKnown  # it uncovers what a caller's local variable hid
    state.variables[name], state.attributes[name] = None, ""
    return 0
