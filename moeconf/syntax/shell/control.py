"""Branches, jumps, calls and subshells. Where a condition is unknown, both ways are followed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from moeconf.diagnostics import Location
from moeconf.syntax.commands import Causes
from moeconf.syntax.limits import check_depth
from moeconf.syntax.shell.context import Context
from moeconf.syntax.shell.expansion import Expander
from moeconf.syntax.shell.guards import Guards
from moeconf.syntax.shell.merging import merged
from moeconf.syntax.shell.results import Started
from moeconf.syntax.shell.state import Function, State
from moeconf.syntax.shell.streams import OUTPUT
from moeconf.syntax.shell.syntax import Statement
from moeconf.syntax.shell.values import (
    UNMODELLED,
    Status,
    Truth,
    Value,
    causes_of,
    literal,
    together,
)

Action = Callable[[], object]
JumpKind = Literal["exit", "return", "break", "continue", "abort"]
"""`abort` drops the rest of a line, as bash does after some errors."""


class Jump(Exception):
    def __init__(self, kind: JumpKind, location: Location | None, levels: int = 1) -> None:
        self.kind, self.location, self.levels = kind, location, levels

    def past_a_loop(self) -> "Jump":
        return Jump(self.kind, self.location, max(self.levels - 1, 1))


class Pending(NamedTuple):
    """A jump that may or may not have been taken. Its state joins the other where it lands."""

    jump: Jump
    state: State
    causes: Causes


def nothing() -> None:
    pass


class Control(Expander):
    def __init__(self, state: State, guards: Guards, context: Context) -> None:
        super().__init__(state, guards, context)
        self.doubts: Causes = ()
        """What decides whether the current statement runs at all."""
        self.pending: list[Pending] = []
        self.started: list[Started] = []
        self.loops = 0
        """How many loops a `break` could leave."""
        self.is_tested = False
        """The status of the current statement is asked for, so `set -e` leaves it alone."""
        self.subshells = 0
        self.running: list[Function] = []
        self._depth = 0

    def run(self, block: list[Statement]) -> Status:
        raise NotImplementedError

    def evaluate(self, code: Value) -> Status:
        raise NotImplementedError

    def branch(self, truth: Truth, taken: Action, other: Action = nothing) -> None:
        self.guards.is_decided = isinstance(truth, bool)
        if isinstance(truth, bool):
            (taken if truth else other)()
            return
        before, doubts = self.state, self.doubts
        self.doubts = together(doubts + truth)
        states, jumps = [], []
        for action in (taken, other):
            self.state, self.guards.is_decided = self.copy_of(before), False
            try:
                action()
                states.append(self.state)
            except Jump as jump:
                jumps.append(Pending(jump, self.state, truth))
        self.doubts, self.guards.is_decided = doubts, False
        if not states:
            last = min(jumps, key=lambda pending: pending.jump.kind == "exit")
            self.pending += [pending for pending in jumps if pending is not last]
            self.state = last.state
            raise last.jump
        self.pending += jumps
        self.state = self.merged(states[0], states[1], truth) if states[1:] else states[0]

    def copy_of(self, state: State) -> State:
        self.spend(1 + (len(state.variables) + len(state.files)) / 200)
        return state.copy()

    def merged(self, one: State, other: State, causes: Causes) -> State:
        changed = (v for name, v in one.variables.items() if v is not other.variables.get(name))
        size = sum(len(binding or ()) for binding in changed)
        self.spend((len(one.variables) + len(one.files) + size) / 30)
        state = merged(one, other, causes, self.inherited)
        for name, text in self.named.items():
            if isinstance(value := state.variables.get(name), tuple) and causes_of(value):
                state.variables[name] = literal(text)
        return state

    def may_abort(self) -> None:
        self._may_fail("abort", UNMODELLED)

    def may_exit(self, causes: Causes = UNMODELLED) -> None:
        """Once the script itself has ended, nothing is started. So only a subshell's end counts."""
        if self.subshells:
            self._may_fail("exit", causes)

    def _may_fail(self, kind: JumpKind, causes: Causes) -> None:
        state = self.copy_of(self.state)
        state.status = causes
        self.pending.append(Pending(Jump(kind, self.location), state, causes))

    @contextlib.contextmanager
    def landing(self, *kinds: JumpKind) -> Iterator[None]:
        """Where jumps of these kinds end."""

        def lands(jump: Jump) -> bool:
            return jump.kind in kinds and (jump.levels == 1 or "exit" in kinds)

        first, passing = len(self.pending), None
        try:
            yield
        except Jump as jump:
            passing = None if lands(jump) else jump
        if passing is None and len(self.pending) == first:
            return
        arrived = [pending for pending in self.pending[first:] if lands(pending.jump)]
        others = [pending for pending in self.pending[first:] if not lands(pending.jump)]
        self.spend((len(arrived) + len(others)) / 10)
        if passing and arrived:  # the way goes on only where an earlier jump was taken
            others.append(Pending(passing, self.state, arrived[0].causes))
            self.state, passing = arrived.pop().state, None
        if "break" in kinds:
            others = [pending._replace(jump=pending.jump.past_a_loop()) for pending in others]
            passing = passing and passing.past_a_loop()
        self.pending[first:] = others
        if passing:
            raise passing
        for pending in arrived:
            self.state = self.merged(self.state, pending.state, pending.causes)

    @contextlib.contextmanager
    def undoing(self, undo: Callable[[State], None]) -> Iterator[None]:
        """Undo something on every way out, whether by a jump or not."""
        first = len(self.pending)
        try:
            yield
        except Jump:
            self._undo(undo, first)
            raise
        self._undo(undo, first)

    def _undo(self, undo: Callable[[State], None], first: int) -> None:
        for state in (self.state, *(pending.state for pending in self.pending[first:])):
            undo(state)

    @contextlib.contextmanager
    def nested(self, loops: int | None = None) -> Iterator[None]:
        self._depth += 1
        check_depth(self._depth, self.location)
        outer_loops = self.loops
        self.loops = outer_loops if loops is None else loops
        try:
            yield
        finally:
            self._depth -= 1
            self.loops = outer_loops

    def tested(self, block: list[Statement]) -> Status:
        before, self.is_tested = self.is_tested, True
        try:
            return self.run(block)
        finally:
            self.is_tested = before

    def call(self, function: Function, arguments: list[Value], may_lack_arguments: bool) -> Status:
        self.state.enter_function(tuple(arguments), may_lack_arguments)
        self.sourced.append(function.file)
        self.running.append(function)
        try:
            with self.nested(loops=0), self.landing("return"), self.undoing(State.leave_function):
                self.run(function.definition.blocks[0])
        finally:
            self.sourced.pop()
            self.running.pop()
        return self.state.status

    def isolated(self, action: Action, state: State | None = None) -> Status:
        """Run in a subshell, of which only the status and the files remain."""
        outer = self.state
        self.state = state or self.copy_of(outer)
        self.state.traps = ()
        self.subshells += 1
        with self.streams.scope(), self.nested():
            with self.landing("exit", "return", "break", "continue", "abort"):
                action()
            self.run_exit_traps()
        self.subshells -= 1
        outer.status, outer.files = self.state.status, self.state.files
        self.state = outer
        return outer.status

    def captured(self, action: Action) -> Value:
        """What a subshell prints."""
        with self.streams.scope():
            pipe = self.streams.keys[OUTPUT] = self.streams.pipe()
            self.isolated(action)
            return self.streams.text_in(pipe)

    def run_exit_traps(self) -> None:
        """Whether a trap was set on every way here is not kept, so each only may run."""
        handlers = [handler for signal, handler in self.state.traps if signal == "EXIT"]
        self.state.traps = ()
        for handler in handlers:
            with self.landing("exit", "return", "break", "continue", "abort"):
                self.may_run(handler)

    def may_run(self, handler: Value) -> None:
        """Follow a trap that may go off now. It leaves the status as it is."""

        def run() -> None:
            status, traps = self.state.status, self.state.traps
            self.state.traps = ()
            self.evaluate(handler)
            self.state.status, self.state.traps = status, traps

        is_decided, stop = self.guards.is_decided, self.guards.stop
        self.branch(UNMODELLED, run)
        self.guards.is_decided, self.guards.stop = is_decided, stop

    def set_status(self, status: Status) -> None:
        self.state.status = status

    def each_way(self, causes: Causes, actions: list[Callable[[], Status]]) -> Status:
        """Follow several commands, of which one runs."""

        def run(index: int) -> None:
            def this() -> None:
                self.set_status(actions[index]())

            is_last = index == len(actions) - 1
            self.branch(is_last or causes, this, functools.partial(run, index + 1))

        run(0)
        return self.state.status
