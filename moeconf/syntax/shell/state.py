"""What a shell remembers, and what is left of that after a branch whose outcome is unknown."""

import dataclasses
import itertools
import re
from typing import Any

from moeconf.diagnostics import Location
from moeconf.rules.files import PAST_A_LIMIT
from moeconf.syntax.limits import MAX_NODES, Refusal
from moeconf.syntax.shell.values import (
    Array,
    Causes,
    Piece,
    Truth,
    Value,
    causes_of,
    literal,
    location_of,
    searchable,
)

MAX_STEPS = 100_000
Binding = Value | Array | None
"""None once the script has unset the variable."""


class Steps:
    """Bounds the work on a script. Long text and large arrays count as several steps."""

    def __init__(self) -> None:
        self.steps, self.tokens = 0.0, 0

    def spend(self, steps: float, location: Location | None) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            message = f"the script runs past the limit of {MAX_STEPS:,} steps"
            raise Refusal(PAST_A_LIMIT, message, location)

    def scan(self, location: Location | None) -> None:
        self.tokens += 1
        if self.tokens > MAX_NODES:
            message = f"the file expands past the limit of {MAX_NODES:,} nodes"
            raise Refusal(PAST_A_LIMIT, message, location)


@dataclasses.dataclass
class State:
    arguments: tuple[Value, ...]
    script: Value
    """`$0`."""
    folder: Value | None = None
    """None until the script changes it."""
    variables: dict[str, Binding] = dataclasses.field(default_factory=dict)
    functions: dict[str, Any] = dataclasses.field(default_factory=dict)
    shadowed: dict[str, Any] | None = None
    """Inside a function, what its local variables hide."""
    exported: frozenset[str] = frozenset()
    associative: frozenset[str] = frozenset()
    integers: frozenset[str] = frozenset()
    export_all: bool = False
    status: Truth = True

    def copy(self) -> "State":
        shadowed = self.shadowed and dict(self.shadowed)
        return dataclasses.replace(self, variables=dict(self.variables), shadowed=shadowed)


def merged(one: State, other: State, causes: Causes, inherited: Any) -> State:
    """What is sure whichever of the two states holds. `inherited` gives the first values."""
    state = one.copy()
    for name in one.variables.keys() | other.variables.keys():
        ours, theirs = one.variables.get(name, ...), other.variables.get(name, ...)
        if ours is not theirs:
            sides = [inherited(name) if side is ... else side for side in (ours, theirs)]
            state.variables[name] = _either(name, sides[0], sides[1], causes)
    if one.arguments != other.arguments:
        state.arguments = _common_elements("$@", one.arguments, other.arguments, causes)
    if one.folder != other.folder:
        state.folder = (Piece("$PWD", None, causes),)
    state.functions = other.functions | one.functions
    state.exported |= other.exported
    state.associative |= other.associative
    state.status = one.status if one.status == other.status else causes
    return state


def _either(name: str, one: Binding, other: Binding, causes: Causes) -> Binding:
    if not isinstance(one, dict) and not isinstance(other, dict):
        return None if one is other else _common_text(name, one or (), other or (), causes)
    ours, theirs = as_array(one), as_array(other)
    if any(isinstance(key, str) for key in (*ours, *theirs)):
        sides = ((key, ours.get(key, ()), theirs.get(key, ())) for key in ours | theirs)
        return {key: _common_text(name, mine, yours, causes) for key, mine, yours in sides}
    written = f"${{{name}[@]}}"
    return dict(
        enumerate(_common_elements(written, (*ours.values(),), (*theirs.values(),), causes))
    )


def as_array(binding: Binding) -> Array:
    return binding if isinstance(binding, dict) else {} if binding is None else {0: binding}


def _same(one: Value, other: Value) -> bool:
    return one is other or (searchable(one), causes_of(one)) == (
        searchable(other),
        causes_of(other),
    )


def _common_elements(
    written: str, one: tuple[Value, ...], other: tuple[Value, ...], causes: Causes
) -> tuple[Value, ...]:
    shared = len([*itertools.takewhile(bool, map(_same, one, other))])
    if not (rest := one[shared:] + other[shared:]):
        return one
    causes = causes_of([Piece("", None, causes)], *rest)
    return (
        *one[:shared],
        (Piece(written, location_of(rest[0]), causes, "always", _flags_in(*rest)),),
    )


def _common_text(name: str, one: Value, other: Value, causes: Causes) -> Value:
    """Words that both sides start with stay known, as after `OPTIONS="$OPTIONS --more"`."""
    if _same(one, other):
        return one
    alike = (_same((mine,), (yours,)) for mine, yours in zip(one, other, strict=False))
    shared = len([*itertools.takewhile(bool, alike)])
    start, rests = one[:shared], [searchable(side[shared:]) for side in (one, other)]
    if not searchable(start)[-1:].isspace():
        at_break = start and all(not rest or rest[0].isspace() for rest in rests)
        start = start + literal(" ") if at_break else ()
    several = start or any(len(rest.split()) != 1 or rest[0] in "-\0" for rest in rests)
    if not start and not all(cause.isidentifier() or cause.isdigit() for cause in causes):
        causes = (name,)
    causes = causes_of([Piece("", None, causes)], one[shared:], other[shared:])
    location = location_of(one[shared:] or other[shared:])
    among = _flags_in(one[len(start) and shared :], other[len(start) and shared :])
    return (*start, Piece(f"${name}", location, causes, "unquoted" if several else "never", among))


def _flags_in(*values: Value) -> tuple[str, ...] | None:
    """None if there may be others. An unknown that follows a flag is taken for its value."""
    flags: list[str] = []
    for piece in itertools.chain(*values):
        if piece.unknown and piece.among is None and (piece.splits == "always" or not flags):
            return None
        flags += piece.among or re.findall(r"(?<!\S)--[\w-]+", piece.text)
    return tuple(dict.fromkeys(flags))
