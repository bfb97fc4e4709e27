"""Variables, and the expansion of words into the arguments that a command gets."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from moeconf.diagnostics import Location
from moeconf.rules.files import PAST_A_LIMIT
from moeconf.syntax.limits import MAX_BYTES, Refusal
from moeconf.syntax.loader import Loader
from moeconf.syntax.shell.arithmetic import Calculation, assigned_in
from moeconf.syntax.shell.patterns import brace_expanded, edited
from moeconf.syntax.shell.state import Binding, State, Steps, as_array
from moeconf.syntax.shell.tokens import Arithmetic, Expansion, Parameter, Parts, Token
from moeconf.syntax.shell.values import (
    HOLE,
    Array,
    NotKnown,
    Piece,
    Text,
    Value,
    causes_of,
    joined,
    known,
    literal,
    location_of,
    searchable,
    text_of,
    unknown,
)

_BREAK = Piece(" ", mode="expanded")
"""Stands between the elements of an array. It is told by identity."""
_BLANKS = " \t\n"
# The shell's own variables. This process's values would not be the launch's.
_VOLATILE = re.compile(r"RANDOM|SECONDS|HOSTNAME|OLDPWD|LINENO|OSTYPE|[EP]?[UP]ID|BASH\w*|[$!_-]")


class Expander:
    def __init__(
        self, state: State, steps: Steps, named: Mapping[str, str], loader: Loader
    ) -> None:
        self.state, self.steps, self.named, self.loader = state, steps, named, loader
        self.location: Location | None = None
        self.files: list[Value] = [state.script]
        """`BASH_SOURCE`, with the innermost file last."""
        self.assumed: list[str] = []
        """The variables that were taken as unset, once for each time."""
        self.required: frozenset[str] = frozenset()
        """Those without which the script stops, and which therefore hold something."""
        self.unread: tuple[str, ...] = ()
        """What would settle the sourced files that could not be read, and may define arrays."""
        self.substitute: Callable[[list[Token], Expansion], Value]

    def inherited(self, name: str) -> Binding:
        if name in self.named:
            return literal(self.named[name])
        if name == "IFS":
            return literal(_BLANKS)
        if _VOLATILE.fullmatch(name) or name in self.required:
            return unknown(f"${name}", None, (name,) if name.isidentifier() else ())
        return literal(os.environ[name]) if name in os.environ else None

    def get(self, name: str) -> Binding:
        state = self.state
        if name in state.variables:
            return state.variables[name]
        if name in ("@", "*"):
            return dict(enumerate(state.arguments, 1))
        if name.isdigit():
            found = element(dict(enumerate((state.script, *state.arguments))), int(name[:9]))
            return self.inherited(name) if found is None and name in self.required else found
        if name == "#":
            self.assumed += ["@"] * (not state.arguments)
            return _count(dict(enumerate(state.arguments)))
        if name == "?":
            status = state.status
            return (
                literal(int(not status))
                if isinstance(status, bool)
                else unknown("$?", None, status)
            )
        if name == "PWD":
            return state.folder or literal(os.getcwd())
        if name == "BASH_SOURCE":
            return dict(enumerate(reversed(self.files)))
        return self.inherited(name)

    def set(self, name: str, binding: Binding, append: bool = False) -> None:
        """Assign. A value that cannot be worked out is the one that --var gives for the name."""
        state, before = self.state, self.state.variables.get(name)
        if isinstance(binding, tuple):
            if name in state.integers:
                binding = self.number(literal(f"{name}+" * append) + binding)
            elif append:
                binding = as_array(self.get(name)).get(0, ()) + binding
            if causes_of(binding) and name in self.named and not append:
                binding = literal(self.named[name])
            binding = tuple(self._owned(piece, name) for piece in binding)
            if isinstance(before, dict):
                binding = {0: binding} | before | {0: binding}
        self.steps.spend(len(binding or ()) / 100, self.location)
        state.variables[name] = binding
        if state.export_all:
            state.exported |= {name}

    def _owned(self, piece: Piece, name: str) -> Piece:
        if not piece.unknown:
            return piece
        causes = (c if c.isidentifier() or c.isdigit() or c == "@" else name for c in piece.unknown)
        return piece._replace(unknown=tuple(dict.fromkeys(causes)))

    def set_element(self, name: str, subscript: Value, value: Value, append: bool = False) -> None:
        array = as_array(self.get(name))
        try:
            key = self.key(name, subscript, array)
        except NotKnown as error:
            self.set(name, {0: (Piece(f"${{{name}[@]}}", self.location, error.causes, "always"),)})
            return
        array = array | {key: array.get(key, ()) * append + value}
        self.set(name, array if name in self.state.associative else dict(sorted(array.items())))

    def key(self, name: str, subscript: Value, array: Array) -> int | str:
        if name in self.state.associative:
            return known(subscript)
        index = self.calculate(subscript)
        return index if index >= 0 else index + next_index(array)

    def calculate(self, expression: Value) -> int:
        text = searchable(expression)
        self.steps.spend(0.2 + len(text) / 50, self.location)
        try:
            return Calculation(known(expression), self._integer, self._store).result()
        except NotKnown as error:
            for name in assigned_in(text):
                self.set(name, (Piece(f"${name}", self.location, error.causes),))
            raise

    def number(self, expression: Value) -> Value:
        try:
            return literal(self.calculate(expression), self.location)
        except NotKnown as error:
            return (Piece(f"$(({text_of(expression)[:50]}))", self.location, error.causes),)

    def _integer(self, reference: str) -> int:
        name, _, subscript = reference.removesuffix("]").partition("[")
        array = as_array(self.get(name))
        value = element(array, self.key(name, literal(subscript), array) if subscript else 0)
        if value is None and name not in self.state.variables:
            raise NotKnown((name,))
        return self.calculate(value or ())

    def _store(self, reference: str, number: int) -> None:
        name, _, subscript = reference.removesuffix("]").partition("[")
        if subscript:
            self.set_element(name, literal(subscript), literal(number, self.location))
        else:
            self.set(name, literal(number, self.location))

    def value(self, parts: Parts, testing: bool = False) -> Value:
        """A word that is not split, as on the right of an assignment."""
        return tuple(Piece(" ") if p is _BREAK else p for p in self.pieces(parts, testing))

    def fields(self, parts: Parts, testing: bool = False) -> list[Value]:
        """The arguments that a word becomes. `testing` takes an unnamed variable as unset."""
        words = brace_expanded(parts, self.steps)
        return [field for word in words for field in self.split(self.pieces(word, testing))]

    def separators(self) -> str:
        binding = self.get("IFS")
        return searchable(binding) if isinstance(binding, tuple) else _BLANKS

    def split(self, pieces: list[Piece]) -> list[Value]:
        fields: list[list[Piece]] = [[]]
        plain = self.separators() == _BLANKS
        for piece in pieces:
            if piece is _BREAK:
                fields.append([])
            elif piece.mode != "expanded" or piece.unknown or (piece.text.isalnum() and plain):
                fields[-1].append(piece)
            else:
                text, start = Text([piece]), 0
                for match in re.finditer(_separator(self.separators()), piece.text):
                    fields[-1] += text.slice(start, match.start())
                    if match[0].strip(_BLANKS):
                        fields[-1].append(Piece("", piece.location))
                    fields.append([])
                    start = match.end()
                    self.steps.spend(0.2, self.location)
                fields[-1] += text.slice(start)
        return [tuple(field) for field in fields if field]

    def pieces(self, parts: Parts, testing: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for index, part in enumerate(parts):
            if isinstance(part, Expansion):
                pieces += self._expanded(part, testing)
            elif not index and part.mode == "plain" and part.text.partition("/")[0] == "~":
                home = as_array(self.get("HOME")).get(0) or unknown("~", part.location, ("HOME",))
                pieces += [*(p._replace(mode="quoted") for p in home), *Text([part]).slice(1)]
            else:
                pieces.append(part)
        self.steps.spend(len(parts) / 10, self.location)
        return pieces

    def _expanded(self, part: Expansion, testing: bool) -> list[Piece]:
        what, mode = part.what, "quoted" if part.quoted else "expanded"
        try:
            if isinstance(what, Parameter):
                values, inline = self._parameter(what, part, testing)
            elif isinstance(what, Arithmetic):
                number = self.number(self.value(what.parts))[0]
                values, inline = [(number._replace(location=part.location),)], False
            else:
                values, inline = [self.substitute(what.tokens, part)], False
        except NotKnown as error:
            values, inline = [unknown(part.text, part.location, error.causes)], False
        pieces: list[Piece] = []
        self.steps.spend(sum(map(len, values)) / 3, part.location)
        for value in values:
            pieces.append(_BREAK)
            for piece in value or [Piece("")] * part.quoted:
                kept: Any = "quoted" if inline and piece.mode == "quoted" else mode
                copy = Piece(piece.text, piece.location or part.location, *piece[2:-1], kept)
                pieces.append(piece if piece is _BREAK else copy)
        size = sum([len(piece.text) for piece in pieces])
        if size > MAX_BYTES:
            raise Refusal(PAST_A_LIMIT, "a value grows past the limit of 2 MiB", part.location)
        self.steps.spend(size / 200, part.location)
        return pieces[1:]

    def _parameter(
        self, what: Parameter, part: Expansion, testing: bool
    ) -> tuple[list[Value], bool]:
        """Its values, and whether they are an operand's, in which quotes still count."""
        name, operator = what.name, what.operator
        subscript = self.value(what.subscript) if what.subscript else ()
        every = name if name in ("@", "*") else text_of(subscript)
        every = every if every in ("@", "*") else ""
        if what.prefix == "!" and not every:
            name = known(self._parameter(Parameter(name), part, False)[0][0])
        if not re.fullmatch(r"\w+|[-@*#?$!]", name, re.A) or operator in ("@", "*"):
            raise NotKnown(())
        array = as_array(self.get(name))
        self.steps.spend(len(array) / 100, part.location)
        if not every:
            found = element(array, self.key(name, subscript, array) if subscript else 0)
            array = {} if found is None else {0: found}
        unnamed = not array and name not in self.state.variables and name not in ("@", "*")
        unnamed = unnamed and not (name.isdigit() and self.state.shadowed is not None)
        tests = operator[-1:] in ("-", "=", "+")
        if unnamed and (tests or testing or (every and not self.unread)):
            self.assumed.append(name)
        elif unnamed and every:
            return [(Piece(part.text, part.location, self.unread, "always"),)], False
        elif unnamed:
            raise NotKnown((name,))
        values = list(array.values())
        if what.prefix == "#":
            return [_count(array) if every else literal(len(known(joined(values))))], False
        if what.prefix == "!" and every:
            known(_count(array))
            values = [literal(key) for key in array]
        if tests:
            text = searchable(joined(values))
            # An unknown value is its own default's stand-in, and settles no alternative.
            if operator[-1] == "+" and set(text) == {HOLE} and name not in self.required:
                raise NotKnown(causes_of(*values))
            absent = not values or (operator[0] == ":" and not text)
            if absent != (operator[-1] == "+"):
                operand = tuple(self.pieces(what.operand))
                if operator[-1] == "=":
                    self.set(name, operand)
                return [operand], operator[-1] != "="
            values = [] if absent else values
        elif operator == ":":
            values = self._sliced(what, array, bool(every))
        elif operator and operator[-1] != "?":
            pattern, new = self.value(what.operand), known(self.value(what.replacement))
            texts = [edited(known(value), operator, pattern, new, self.steps) for value in values]
            values = list(map(literal, texts, map(location_of, values)))
        if every == "@" or (every and not part.quoted):
            return values, False
        return [joined(values, self.separators()[:1])], False

    def _sliced(self, what: Parameter, array: Array, every: bool) -> list[Value]:
        offset, colon, length = known(self.value(what.operand)).partition(":")
        start, count = self.calculate(literal(offset)), self.calculate(literal(length))
        items: Any = list(array.values()) if every else known(array.get(0, ()))
        if every:
            known(_count(array))
            items = [self.state.script] * (what.name in ("@", "*")) + items
        items = items[start:] if start >= -len(items) else items[:0]
        items = items[:count] if colon else items
        return list(items) if every else [literal(items, location_of(array.get(0, ())))]


def _separator(characters: str) -> str:
    blanks = "".join(c for c in _BLANKS if c in characters) + HOLE
    others = re.escape("".join({*characters[:99]} - {*_BLANKS}) + HOLE)
    return f"[{blanks}]*+[{others}][{blanks}]*+|[{blanks}]++"


def stands_for_many(value: Value) -> bool:
    """Whether an argument may really be any number of them."""
    if any(piece.splits == "always" for piece in value):
        return True
    pieces = [piece for piece in value if piece.text]
    loose = (piece.splits == "unquoted" and piece.mode != "quoted" for piece in pieces)
    return bool(pieces) and all(loose)


def _is_stretch(value: Value) -> bool:
    return any(piece.splits == "always" for piece in value)


def element(array: Array, key: int | str) -> Value | None:
    """Behind an unknown stretch of an array, no position is known."""
    for index, value in array.items():
        if _is_stretch(value):
            return tuple(p._replace(splits="unquoted") if p.unknown else p for p in value)
        if index == key:
            return value
    return None


def next_index(array: Array) -> int:
    last = next(reversed(array), -1)
    return last + 1 if isinstance(last, int) else len(array)


def _count(array: Array) -> Value:
    if causes := causes_of(*filter(stands_for_many, array.values())):
        return (Piece("$#", None, causes),)
    return literal(len(array))
