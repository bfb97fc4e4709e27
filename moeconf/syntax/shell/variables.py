"""Reading and assigning variables, with their attributes, and arithmetic on them."""

import fnmatch
import os
import re
from collections.abc import Container

from moeconf.diagnostics import Location
from moeconf.syntax.commands import Cause, Causes
from moeconf.syntax.shell import arrays
from moeconf.syntax.shell.arithmetic import Calculation, assigned_in
from moeconf.syntax.shell.arrays import Array, Binding, as_array, as_scalar, element
from moeconf.syntax.shell.context import Context
from moeconf.syntax.shell.guards import Guards, is_blank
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
    State,
)
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Piece,
    Value,
    causes_of,
    is_stretch,
    known,
    literal,
    searchable,
    text_of,
    together,
    unknown,
    unknown_word,
    unknown_words,
)

BLANKS = " \t\n"
ALL_ARGUMENTS = Cause("argument", "@")
NAME = re.compile(r"[A-Za-z_]\w*+", re.A)
_REFERENCE = re.compile(r"([A-Za-z_]\w*+|\d++|[@*])(?:\[(.+)\])?", re.A | re.S)
# The shell's own variables. This process's values would not be the launch's.
_OF_THE_SHELL = re.compile(
    r"HOSTNAME|OLDPWD|(OS|HOST|MACH)TYPE|[EP]?[UP]ID|BASH\w*|SHLVL|SHELLOPTS|GROUPS|[$!-]"
)
_ALWAYS_CHANGING = {
    *("RANDOM", "SRANDOM", "SECONDS", "EPOCHSECONDS", "EPOCHREALTIME", "LINENO"),
    *("PIPESTATUS", "FUNCNAME", "DIRSTACK", "_"),
}
_SET_BY_THE_SHELL = {"IFS": BLANKS, "OPTIND": "1"}
_MOST_REFERENCES = 8


def cause_of(name: str) -> Cause:
    """What to ask the user for, where a parameter is not given."""
    return Cause("argument" if name.isdigit() else "variable", name)


def name_and_subscript(reference: str) -> tuple[str, Value | None]:
    """Of `name` or `name[subscript]`."""
    if not (match := _REFERENCE.fullmatch(reference)) or "$" in reference:
        raise NotKnown
    return match[1], literal(match[2].strip("'\"")) if match[2] else None


class Variables:
    def __init__(self, state: State, guards: Guards, context: Context) -> None:
        self.state, self.guards, self.context = state, guards, context
        self.steps, self.named = context.steps, context.named
        self.location: Location | None = None
        self.sourced: list[Value] = [state.script]
        """`BASH_SOURCE`, with the innermost file last."""

    def spend(self, steps: float) -> None:
        self.steps.spend(steps, self.location)

    def may_abort(self) -> None:
        """After an error, bash may drop the rest of the line."""
        raise NotImplementedError

    def inherited(self, name: str) -> Value | None:
        """What a variable holds that the script has not assigned."""
        if name in self.named:
            return literal(self.named[name])
        if name in _SET_BY_THE_SHELL:
            return literal(_SET_BY_THE_SHELL[name])
        if _OF_THE_SHELL.fullmatch(name):
            causes = (cause_of(name),) if NAME.match(name) else UNMODELLED
            return unknown(f"${name}", None, causes)
        if cause_of(name) in self.guards.required:
            return _filled_in(name)
        if self.state.unread_code:
            return unknown(f"${name}", None, (Cause("computed", name),))
        if self.state.has_callers_environment and name in os.environ:
            return literal(os.environ[name])
        return None

    def target_of(self, name: str) -> str:
        """The variable that a name stands for, after `declare -n`."""
        for _ in range(_MOST_REFERENCES):
            if not self.state.has(name, REFERENCE):
                return name
            if (target := as_scalar(self.state.variables.get(name))) is None:
                return name
            if not NAME.fullmatch(name := known(target)):
                break
        raise NotKnown

    def get(self, name: str) -> Binding:
        state = self.state
        try:
            name = self.target_of(name)
        except NotKnown as error:
            return unknown(f"${name}", self.location, error.causes)
        if name in _ALWAYS_CHANGING:
            return unknown(f"${name}", None)
        if name in state.variables:
            return state.variables[name]
        if name.isdigit():
            return self._argument(name)
        return self._special(name) or self.inherited(name)

    def _argument(self, number: str) -> Value | None:
        state = self.state
        found = element(dict(enumerate((state.script, *state.arguments))), int(number[:9]))
        if found is None and state.may_lack_arguments and cause_of(number) in self.guards.required:
            return _filled_in(number)
        return found

    def _special(self, name: str) -> Binding:
        state = self.state
        if name in ("@", "*"):
            return dict(enumerate(state.arguments, 1))
        if name == "#":
            if state.may_lack_arguments:
                self.guards.blanks.append(ALL_ARGUMENTS)
            return arrays.count(dict(enumerate(state.arguments)))
        if name == "?" and isinstance(state.status, tuple):
            return unknown_word("$?", None, state.status)
        if name == "?":
            return literal(state.status)
        if name == "PWD":
            return self.folder()
        if name == "BASH_SOURCE":
            return dict(enumerate(reversed(self.sourced)))
        return None

    def folder(self) -> Value:
        return self.state.folder or literal(os.getcwd())

    def separators(self) -> str:
        """`IFS`, with a `HOLE` if it is unknown."""
        value = as_scalar(self.get("IFS"))
        return BLANKS if value is None else searchable(value)

    def before_appending(self, name: str) -> Binding:
        """A file that was not read may have begun what the script adds to."""
        binding = self.get(name)
        if binding is None and self.state.unread_files and name not in self.state.variables:
            return unknown(f"${{{name}[@]}}", self.location, self.state.unread_files)
        return binding

    def set(self, name: str, binding: Value | Array, append: bool = False) -> None:
        """Assign. Only a scalar can be appended."""
        if (target := self._assignable(name)) is None:
            return
        state = self.state
        if isinstance(binding, dict):
            if state.attributes.get(target):
                binding = {key: self._converted(target, value) for key, value in binding.items()}
            self._store(target, binding)
        elif isinstance(state.variables.get(target), dict):
            self.set_element(target, literal(0), binding, append)
        else:
            before = as_scalar(self.before_appending(target)) if append else None
            value = self._converted(target, binding, before)
            self._store(target, self._settled(target, value, append))

    def set_element(self, name: str, subscript: Value, value: Value, append: bool = False) -> None:
        if (target := self._assignable(name)) is None:
            return
        array = as_array(self.before_appending(target))
        try:
            key = self.key(target, subscript, array)
        except NotKnown as error:
            self._store(target, self.unknown_array(target, error.causes))
            return
        value = self._converted(target, value, element(array, key) if append else None)
        self._store(target, self.with_element(array, key, value))

    def with_element(self, array: Array, key: int | str, value: Value | None) -> Array:
        """None removes the element."""
        stretches = [index for index, each in array.items() if is_stretch(each)]
        if isinstance(key, int) and stretches and key >= int(stretches[0]):
            first = int(stretches[0])
            rest = unknown_words("${...}", self.location, causes_of(array[first]))
            return {i: each for i, each in array.items() if int(i) < first} | {first: rest}
        if value is None:
            return {index: each for index, each in array.items() if index != key}
        array = array | {key: arrays.as_single(value)}
        return array if isinstance(key, str) else dict(sorted(array.items()))

    def unknown_array(self, name: str, causes: Causes) -> Array:
        key = HOLE if self.state.has(name, ASSOCIATIVE) else 0
        return {key: unknown_words(f"${{{name}[@]}}", self.location, causes)}

    def _assignable(self, name: str) -> str | None:
        try:
            name = self.target_of(name)
        except NotKnown as error:
            self.forget("*", error.causes)
            return None
        if self.state.has(name, READ_ONLY):
            self.may_abort()
            return None
        return name

    def _converted(self, name: str, value: Value, before: Value | None = None) -> Value:
        """What a variable's attributes make of a value that is put after `before`."""
        attributes = self.state.attributes.get(name, "")
        if UNSURE in attributes:
            return unknown(f"${name}", self.location, (Cause("computed", name),))
        if INTEGER in attributes and before:
            return self.number((*before, Piece("+("), *value, Piece(")")))
        if INTEGER in attributes:
            return self.number(value)
        value = (before or ()) + value
        if LOWER in attributes:
            return tuple(p if p.unknown else p._replace(text=p.text.lower()) for p in value)
        if UPPER in attributes:
            return tuple(p if p.unknown else p._replace(text=p.text.upper()) for p in value)
        return value

    def _settled(self, name: str, value: Value, append: bool) -> Value:
        """A value that cannot be worked out is the one that --var gives for the name."""
        required = self.guards.required
        if required and cause_of(name) in required and is_blank(searchable(value)):
            value = _filled_in(name)
        if not causes_of(value):
            return value
        if name in self.named and not append:
            return literal(self.named[name])
        return tuple(_blamed_on(name, piece) if piece.unknown else piece for piece in value)

    def _store(self, name: str, binding: Value | Array) -> None:
        state = self.state
        self.spend(len(binding) / 100)
        state.variables[name] = binding
        if exports := state.options.get("allexport"):
            state.give(name, EXPORTED if exports is True else MAYBE_EXPORTED)

    def forget(
        self, pattern: str, causes: Causes, may_add: bool = True, spared: Container[str] = ()
    ) -> None:
        """Something that is not followed may have changed the variables that match a pattern.

        With `may_add` it may also have set some that the script has not assigned.
        """
        state = self.state
        self.spend(len(state.variables) / 10)
        for name in fnmatch.filter(state.variables, pattern):
            if not (name in _SET_BY_THE_SHELL or name in spared or state.has(name, READ_ONLY)):
                state.variables[name] = self._forgotten(name, state.variables[name], causes)
                state.give(name, MAYBE_EXPORTED)
        if may_add:
            state.unread_code = together(state.unread_code + causes)

    def _forgotten(self, name: str, binding: Binding, causes: Causes) -> Binding:
        if isinstance(binding, dict):
            return self.unknown_array(name, causes)
        return self._settled(name, unknown(f"${name}", self.location), append=False)

    def key(self, name: str, subscript: Value, array: Array) -> int | str:
        if self.state.has(self.target_of(name), ASSOCIATIVE):
            return known(subscript)
        index = self.calculate(subscript)
        if index >= 0:
            return index
        known(arrays.count(array))
        if index + arrays.next_index(array) < 0:
            self.may_abort()
            raise NotKnown
        return index + arrays.next_index(array)

    def calculate(self, expression: Value) -> int:
        text = searchable(expression)
        self.spend(0.2 + len(text) / 50)
        try:
            return Calculation(known(expression), self._integer, self._set_integer).result()
        except NotKnown as error:
            for name in assigned_in(text):
                if isinstance(self.get(name), dict):
                    self.set(name, self.unknown_array(name, error.causes))
                else:
                    self.set(name, unknown_word(f"${name}", self.location, error.causes))
            raise

    def number(self, expression: Value) -> Value:
        try:
            return literal(self.calculate(expression), self.location)
        except NotKnown as error:
            return unknown_word(f"$(({text_of(expression)}))", self.location, error.causes)

    def _integer(self, reference: str) -> int:
        name, subscript = name_and_subscript(reference)
        array = as_array(self.get(name))
        value = element(array, self.key(name, subscript, array) if subscript else 0)
        if value is None and name not in self.state.variables:
            raise NotKnown((cause_of(name),))
        self.has_read(name, value or ())
        return self.calculate(value or ())

    def _set_integer(self, reference: str, number: int) -> None:
        name, subscript = name_and_subscript(reference)
        if subscript:
            self.set_element(name, subscript, literal(number, self.location))
        else:
            self.set(name, literal(number, self.location))

    def has_read(self, name: str, value: Value) -> None:
        if is_blank(searchable(value)):
            self.guards.blanks.append(cause_of(name))


def _filled_in(name: str) -> Value:
    """What the user puts into a variable that the script insists on."""
    return (Piece(f"${name}", None, (cause_of(name),), "unquoted", is_filled=True),)


def _blamed_on(name: str, piece: Piece) -> Piece:
    """What no input of the script settles, the user can settle by giving the variable."""
    causes = (
        Cause("computed", name) if cause.kind in ("unmodelled", "file") else cause
        for cause in piece.unknown
    )
    return piece._replace(unknown=together(causes))
