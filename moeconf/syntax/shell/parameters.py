"""`$name`, and the many forms of `${name}`."""

import re
from typing import NamedTuple

from moeconf.diagnostics import Location
from moeconf.syntax.commands import Causes
from moeconf.syntax.shell import arrays
from moeconf.syntax.shell.arrays import Array, as_array, element
from moeconf.syntax.shell.context import Context
from moeconf.syntax.shell.escapes import in_quotes
from moeconf.syntax.shell.guards import Guards
from moeconf.syntax.shell.merging import common_text
from moeconf.syntax.shell.patterns import Patterns
from moeconf.syntax.shell.results import Default
from moeconf.syntax.shell.state import ASSOCIATIVE, REFERENCE, State
from moeconf.syntax.shell.tokens import Expansion, Parameter, Parts
from moeconf.syntax.shell.values import (
    UNMODELLED,
    NotKnown,
    Piece,
    Value,
    causes_of,
    is_filled,
    is_stretch,
    joined,
    known,
    literal,
    location_of,
    searchable,
    text_of,
    unknown_word,
    unknown_words,
)
from moeconf.syntax.shell.variables import NAME, Variables, cause_of, name_and_subscript

_PARAMETER_NAME = re.compile(r"\w+|[-@*#?$!]", re.A)
_ALL = ("@", "*")
_CHANGES_OF_CASE = {"U": "^^", "u": "^", "L": ",,"}


class Expanded(NamedTuple):
    values: list[Value]
    keeps_quotes: bool = False
    """The value is an operand, as in `${A:-"a b"}`, whose own quotes still count."""
    joins: bool = False
    """They are the elements of `${A[*]}`, which `IFS` joins wherever words are not split."""


class _Selected(NamedTuple):
    name: str
    subscript: Value | None
    elements: Array
    """Empty if the parameter is unset."""
    every: str
    """`@` or `*` where all elements are meant."""


class Parameters(Variables):
    def __init__(self, state: State, guards: Guards, context: Context) -> None:
        super().__init__(state, guards, context)
        self.defaults: dict[Location, tuple[Default, ...]] = {}
        """The defaults that a value rests on, by the place that the value has."""
        self.defaults_read: list[Default] = []
        self.assigning: str | None = None
        """The variable whose new value is being worked out."""

    def pieces(self, parts: Parts, testing: bool = False) -> list[Piece]:
        raise NotImplementedError

    def value(self, parts: Parts, testing: bool = False) -> Value:
        raise NotImplementedError

    def may_exit(self, causes: Causes = UNMODELLED) -> None:
        raise NotImplementedError

    def is_given_flags(self, name: str) -> bool:
        """Whether the script has a line that puts flags into this variable."""
        raise NotImplementedError

    def patterns(self) -> Patterns:
        return Patterns(self.steps, self.state.is_on("nocasematch"))

    def has_read(self, name: str, value: Value) -> None:
        super().has_read(name, value)
        for piece in value if self.defaults else ():
            if piece.location in self.defaults:
                self.defaults_read += self.defaults[piece.location]

    def parameter(self, what: Parameter, part: Expansion, testing: bool) -> Expanded:
        """`testing` takes a variable that nobody named as unset."""
        if not _PARAMETER_NAME.fullmatch(what.name):
            raise NotKnown
        subscript = self.value(what.subscript) if what.subscript else None
        selected = self._selected(what.name, subscript)
        if what.prefix == "!":
            if names := self._names(what, selected, part):
                return names
            if not selected.elements:
                raise NotKnown((cause_of(what.name),))
            selected = self._selected(*name_and_subscript(known(joined(_values(selected)))))
        has_alternative = what.operator[-1:] in ("-", "=", "+")
        is_assumed = self._is_unnamed(selected)
        is_unset = not selected.elements and not selected.every
        must_be_set = what.operator[-1:] == "?" or self.state.options.get("nounset")
        if is_unset and must_be_set and not has_alternative:
            self.may_exit()
        if is_assumed:
            self._take_as_unset(selected, has_alternative or testing)
        elif not selected.every:
            self.has_read(selected.name, joined(_values(selected)))
        if has_alternative:
            return self._alternative(what, selected, part, is_assumed)
        if what.operator[-1:] == "?":
            self._insist_on(selected, what.operator)
        if what.prefix == "#":
            return Expanded([_length(selected)])
        return self._listed(self._edited(what, selected), selected, part)

    def _selected(self, name: str, subscript: Value | None) -> _Selected:
        binding = self.get(name)
        if subscript is None and name not in _ALL and not isinstance(binding, dict):
            return _Selected(name, None, {} if binding is None else {0: binding}, "")
        array = as_array(binding)
        self.spend(len(array) / 100)
        every = name if name in _ALL else text_of(subscript or ())
        if every in _ALL:
            is_associative = self.state.has(self.target_of(name), ASSOCIATIVE)
            elements = arrays.in_bash_order(array) if is_associative else array
            return _Selected(name, subscript, elements, every)
        found = element(array, self.key(name, subscript or literal(0), array))
        return _Selected(name, subscript, {} if found is None else {0: found}, "")

    def _names(self, what: Parameter, selected: _Selected, part: Expansion) -> Expanded | None:
        """The forms of `${!name}` that give names or keys, and not another variable's value."""
        if what.operator in _ALL and not what.operand:
            return Expanded([literal(what.name) + unknown_words("...", part.location)])
        if selected.every and what.subscript:
            if what.operator:
                raise NotKnown
            if self._is_unnamed(selected):
                self._take_as_unset(selected, is_tested=False)
            known(arrays.count(selected.elements))
            return self._listed([literal(key) for key in selected.elements], selected, part)
        if self.state.has(what.name, REFERENCE):
            return Expanded([literal(self.target_of(what.name))])
        return None

    def _is_unnamed(self, selected: _Selected) -> bool:
        """Whether neither the script nor the user has said what the parameter holds."""
        if selected.elements or selected.name in _ALL:
            return False
        if selected.name.isdigit():
            return self.state.may_lack_arguments
        name = self.target_of(selected.name)
        return name not in self.state.variables and self.inherited(name) is None

    def _take_as_unset(self, selected: _Selected, is_tested: bool) -> None:
        """That is right only where the script itself reckons with an unset variable."""
        name, unread = selected.name, self.state.unread_files
        if selected.every and unread and not is_tested:
            raise NotKnown(unread)
        if not (is_tested or selected.every or self._holds_optional_flags(name)):
            raise NotKnown((cause_of(name),))
        self.guards.assume(cause_of(name))

    def _holds_optional_flags(self, name: str) -> bool:
        """As after `if false; then OFFLOAD="--cpu-offloading"; fi`."""
        return not self.state.unread_files and name != self.assigning and self.is_given_flags(name)

    def _insist_on(self, selected: _Selected, operator: str) -> None:
        """`${name:?}` ends a script unless the user has filled the variable in."""
        value = joined(_values(selected))
        if not selected.elements or (operator == ":?" and not searchable(value)):
            self.may_exit()
            if NAME.fullmatch(selected.name) and selected.subscript is None:
                causes = (cause_of(selected.name),)
                self.set(selected.name, unknown_word(f"${selected.name}", None, causes))
            raise NotKnown((cause_of(selected.name),))

    def _alternative(
        self, what: Parameter, selected: _Selected, part: Expansion, is_assumed: bool
    ) -> Expanded:
        """`${name:-word}`, `${name:=word}`, `${name:+word}`, and those without the colon."""
        values, sign = _values(selected), what.operator[-1]
        whole = joined(values)
        if causes_of(whole) and not is_filled(whole):
            return self._unknown_alternative(what, selected, part)
        is_absent = not values or (what.operator[0] == ":" and not searchable(whole))
        if sign == "+" and is_absent:
            return self._listed([], selected, part)
        if sign != "+" and not is_absent:
            return self._listed(values, selected, part)
        operand = tuple(self.pieces(what.operand))
        if is_assumed:
            self._note_default(selected.name, operand)
        if sign != "=":
            return Expanded([operand], keeps_quotes=True)
        self._assign_default(selected, operand)
        return Expanded(_values(self._selected(selected.name, selected.subscript)))

    def _unknown_alternative(
        self, what: Parameter, selected: _Selected, part: Expansion
    ) -> Expanded:
        whole = joined(_values(selected))
        if not what.operand and what.operator[-1] != "+":
            return self._listed(_values(selected), selected, part)
        if selected.every or not all(isinstance(p, Piece) or _only_reads(p) for p in what.operand):
            raise NotKnown(causes_of(whole))
        operand, other = self.value(what.operand), () if what.operator[-1] == "+" else whole
        either = common_text("", operand, other, causes_of(whole))
        either = tuple(p._replace(text=part.text) if p.unknown else p for p in either)
        if what.operator[-1] == "=":
            self._assign_default(selected, either)
        return Expanded([either])

    def _assign_default(self, selected: _Selected, value: Value) -> None:
        if not NAME.fullmatch(selected.name) or selected.every:
            raise NotKnown
        if selected.subscript:
            self.set_element(selected.name, selected.subscript, value)
        else:
            self.set(selected.name, value)

    def _note_default(self, name: str, operand: Value) -> None:
        location = location_of(operand)
        if location and not causes_of(operand):
            default = Default(cause_of(name), text_of(operand))
            self.defaults[location] = (default,)
            self.defaults_read.append(default)

    def _listed(self, values: list[Value], selected: _Selected, part: Expansion) -> Expanded:
        if (
            selected.subscript
            and len(values) == 1
            and len(values[0]) == 1
            and is_stretch(values[0])
        ):
            values = [(values[0][0]._replace(text=f"${{{selected.name}[@]}}"),)]
        if selected.every == "@" or (selected.every and not part.quoted):
            return Expanded(values, joins=selected.every == "*")
        if selected.every:
            return Expanded([self.joined_by_separator(values)])
        return Expanded([joined(values)])

    def joined_by_separator(self, values: list[Value]) -> Value:
        separators = arrays.as_scalar(self.get("IFS"))
        return joined(values, " " if separators is None else known(separators)[:1])

    def _edited(self, what: Parameter, selected: _Selected) -> list[Value]:
        values, operator = _values(selected), what.operator
        if not operator or operator[-1] == "?":
            return values
        if operator == ":":
            return self._sliced(what, selected)
        operand = self.value(what.operand)
        if operator == "@":
            letter, operand = known(operand), ()
            if letter == "Q":
                return list(map(in_quotes, values))
            operator = _CHANGES_OF_CASE.get(letter, "")
        new, patterns = self.value(what.replacement), self.patterns()
        return [
            literal(patterns.edited(known(value), operator, operand, new), location_of(value))
            for value in values
        ]

    def _sliced(self, what: Parameter, selected: _Selected) -> list[Value]:
        offset, colon, length = known(self.value(what.operand)).partition(":")
        start = self.calculate(literal(offset))
        most = self.calculate(literal(length)) if colon else None
        if not selected.every:
            value = joined(_values(selected))
            text = known(value)
            rest = text[start:] if start >= -len(text) else ""
            if most is not None and most < -len(rest):
                self.may_abort()
                raise NotKnown
            return [literal(rest[:most], location_of(value))]
        elements = selected.elements
        if selected.name in _ALL:
            elements = {0: self.state.script} | elements
        elif not isinstance(self.get(selected.name), dict) and elements:
            raise NotKnown
        return _elements_from(elements, start, most)


def _values(selected: _Selected) -> list[Value]:
    return list(selected.elements.values())


def _only_reads(part: Expansion) -> bool:
    return isinstance(part.what, Parameter) and not part.what.operator


def _length(selected: _Selected) -> Value:
    if selected.every:
        return arrays.count(selected.elements)
    return literal(len(known(joined(_values(selected)))))


def _elements_from(elements: Array, start: int, most: int | None) -> list[Value]:
    if (most is not None and most < 0) or any(isinstance(key, str) for key in elements):
        raise NotKnown
    if start < 0 or most is not None:
        known(arrays.count(elements))
    if start < 0:
        start += arrays.next_index(elements)
    passed_over = [value for index, value in elements.items() if int(index) < start]
    if causes := causes_of(*filter(is_stretch, passed_over)):
        raise NotKnown(causes)
    rest = list(elements.values())[len(passed_over) :]
    return rest[:most] if start >= 0 else []
