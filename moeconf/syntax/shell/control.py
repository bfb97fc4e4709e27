"""Branches, loops and functions. Where a condition is unknown, both ways are followed."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from moeconf.diagnostics import Location
from moeconf.syntax.limits import check_depth
from moeconf.syntax.loader import Loader
from moeconf.syntax.shell.expansion import Expander, stands_for_many
from moeconf.syntax.shell.patterns import matcher
from moeconf.syntax.shell.state import State, Steps, merged
from moeconf.syntax.shell.syntax import Statement, parse
from moeconf.syntax.shell.tokens import Expansion, Token
from moeconf.syntax.shell.values import (
    Causes,
    NotKnown,
    Piece,
    Text,
    Truth,
    Value,
    causes_of,
    known,
    literal,
    negated,
    searchable,
    unknown,
)

OUTPUT = "<output>"
"""The variable that collects what a command substitution prints."""
_MOST_WAITS = 8
"""Rounds of a `for` loop that may each have been the last, as when it waits for a server."""
Action = Callable[[], object]


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(
        self, kind: str, location: Location | None, levels: int = 1, failed: bool = False
    ) -> None:
        self.kind, self.location, self.levels, self.failed = kind, location, levels, failed


class Pending(NamedTuple):
    """A jump that may or may not have been taken. Its state joins the other where it lands."""

    jump: Jump
    state: State
    causes: Causes


class Control(Expander):
    def __init__(
        self, state: State, steps: Steps, named: Mapping[str, str], loader: Loader
    ) -> None:
        super().__init__(state, steps, named, loader)
        self.substitute = self._substitute
        self.doubts: Causes = ()
        """What decides whether the current statement runs at all."""
        self.input: Value | None = None
        self.depth = 0
        self._pending: list[Pending] = []
        self._parsed: dict[int, tuple[list[Token], list[Statement]]] = {}

    def command(self, tokens: list[Token]) -> Truth:
        raise NotImplementedError

    def run(self, block: list[Statement]) -> Truth:
        for statement in block:
            self.location = statement.tokens[0].location if statement.tokens else self.location
            self.steps.spend(1, self.location)
            if statement.kind == "command":
                status = self.command(statement.tokens)
                self.state.status = status
            else:
                getattr(self, f"_{statement.kind}")(statement)
        return self.state.status

    def branch(self, truth: Truth, taken: Action, other: Action = tuple) -> None:
        if isinstance(truth, bool):
            (taken if truth else other)()
            return
        before, doubts = self.state, self.doubts
        self.doubts = tuple(dict.fromkeys(doubts + truth))[:8]
        states, jumps = [], []
        for action in (taken, other):
            self.state = self._copy(before)
            try:
                action()
                states.append(self.state)
            except Jump as jump:
                jumps.append(Pending(jump, self.state, truth))
        self.doubts = doubts
        if not states:
            last = min(jumps, key=lambda pending: pending.jump.kind == "exit")
            self._pending += [pending for pending in jumps if pending is not last]
            self.state = last.state
            raise last.jump
        self._pending += jumps
        self.state = self._merged(states[0], states[1], truth) if states[1:] else states[0]

    def _copy(self, state: State) -> State:
        self.steps.spend(1 + len(state.variables) / 200, self.location)
        return state.copy()

    def _merged(self, one: State, other: State, causes: Causes) -> State:
        changed = (v for name, v in one.variables.items() if v is not other.variables.get(name))
        size = sum(len(binding or ()) for binding in changed)
        self.steps.spend((len(one.variables) + size) / 30, self.location)
        state = merged(one, other, causes, self.inherited)
        for name, text in self.named.items():
            if isinstance(value := state.variables.get(name), tuple) and causes_of(value):
                state.variables[name] = literal(text)
        return state

    @contextlib.contextmanager
    def landing(self, *kinds: str) -> Iterator[list[Jump]]:
        """Where jumps of these kinds end. The list receives the one that was surely taken."""
        first, landed = len(self._pending), list[Jump]()
        try:
            yield landed
        except Jump as jump:
            mine = [pending for pending in self._pending[first:] if pending.jump.kind in kinds]
            if jump.kind in kinds and jump.levels <= 1:
                landed.append(jump)
            elif mine:  # the way goes on only where the earlier jump was taken
                self._pending.append(Pending(jump, self.state, mine[0].causes))
                self.state = mine[0].state
            else:
                jump.levels -= "break" in kinds and jump.kind in ("break", "continue")
                raise
        arrived, self._pending[first:] = self._pending[first:], []
        self.steps.spend(len(arrived) / 10, self.location)
        for pending in arrived:
            if pending.jump.kind not in kinds:
                self._pending.append(pending)
                continue
            self.state = self._merged(self.state, pending.state, pending.causes)
            if pending.jump.levels > 1:
                outer = Jump(pending.jump.kind, pending.jump.location, pending.jump.levels - 1)
                self._pending.append(pending._replace(jump=outer))

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        check_depth(self.depth, self.location)
        try:
            yield
        finally:
            self.depth -= 1

    def isolated(self, action: Action, capture: bool = False) -> Value:
        """Run in a subshell, of which only the status and the output remain."""
        outer, self.state = self.state, self._copy(self.state)
        if capture:
            self.state.variables[OUTPUT] = ()
        with self.nested(), self.landing("exit", "return", "break", "continue"):
            action()
        inner, self.state = self.state, outer
        output = inner.variables.get(OUTPUT)
        outer.status = inner.status
        if not capture and OUTPUT in outer.variables:
            outer.variables[OUTPUT] = output
        return output if isinstance(output, tuple) else ()

    def write(self, value: Value) -> None:
        if isinstance(output := self.state.variables.get(OUTPUT), tuple):
            self.steps.spend(len(output) / 500, self.location)
            self.state.variables[OUTPUT] = output + value

    def call(self, function: tuple[Statement, Value], arguments: list[Value]) -> Truth:
        outer = self.state.arguments, self.state.shadowed
        self.state.arguments, self.state.shadowed = tuple(arguments), {}
        self.files.append(function[1])
        try:
            with self.nested(), self.landing("return"):
                self.run(function[0].blocks[0])
        finally:
            self.files.pop()
            self.restore(self.state.shadowed or {})
            self.state.arguments, self.state.shadowed = outer
        return self.state.status

    def restore(self, hidden: Mapping[str, object]) -> None:
        for name, binding in hidden.items():
            self.state.variables.pop(name, None)
            if binding is None or isinstance(binding, tuple | dict):
                self.state.variables[name] = binding

    def _substitute(self, tokens: list[Token], part: Expansion) -> Value:
        if id(tokens) not in self._parsed:
            self._parsed[id(tokens)] = tokens, parse(tokens)
        block, location = self._parsed[id(tokens)][1], self.location
        output = Text(self.isolated(lambda: self.run(block), capture=True))
        self.location = location
        value = output.slice(0, len(output.text.rstrip("\n")))
        if searchable(value) == "\0":
            causes = [cause for cause in causes_of(value) if cause != OUTPUT]
            return unknown(part.text, part.location, tuple(causes))
        return value

    def _compound_statement(self, statement: Statement) -> None:
        self.state.status = True if not statement.blocks[0] else self.state.status
        self.run(statement.blocks[0])

    _do_group = _else_clause = _compound_statement

    def _subshell(self, statement: Statement) -> None:
        self.isolated(lambda: self.run(statement.blocks[0]))

    def _negated_command(self, statement: Statement) -> None:
        status = negated(self.run(statement.blocks[0]))
        self.state.status = status

    def _pipeline(self, statement: Statement) -> None:
        outer, stages = self.input, statement.blocks[0]
        for stage in stages:
            run = functools.partial(self.run, [stage])
            self.input = self.isolated(run, capture=stage is not stages[-1])
        self.input = outer

    def _list(self, statement: Statement) -> None:
        self.run(statement.blocks[0])
        for token, block in zip(statement.tokens, statement.blocks[1:], strict=False):
            wanted = token.kind == "&&"
            truth = self.state.status if wanted else negated(self.state.status)
            skip = functools.partial(self._set_status, not wanted)
            self.branch(truth, functools.partial(self.run, block), skip)

    def _set_status(self, status: Truth) -> None:
        self.state.status = status

    def _function_definition(self, statement: Statement) -> None:
        name = next(token.text for token in statement.tokens if token.text != "function")
        self.steps.spend(len(self.state.functions) / 200, self.location)
        self.state.functions = self.state.functions | {name: (statement, self.files[-1])}

    def _if_statement(self, statement: Statement, later: tuple[Statement, ...] = ()) -> None:
        condition, body = statement.blocks
        clauses = (*(s for s in body if s.kind.endswith("_clause")), *later)
        body = [s for s in body if not s.kind.endswith("_clause")]

        def otherwise() -> None:
            if not clauses:
                self.state.status = True
            elif clauses[0].kind == "elif_clause":
                self._if_statement(clauses[0], clauses[1:])
            else:
                self.run([clauses[0]])

        self.branch(self.run(condition), lambda: self.run(body), otherwise)

    def _case_statement(self, statement: Statement) -> None:
        self._case_items(self.value(statement.tokens[1].parts), statement.blocks[0])

    def _case_items(self, subject: Value, items: list[Statement]) -> None:
        for index, item in enumerate(items):
            patterns = [self.value(token.parts) for token in item.tokens if token.kind == "word"]
            truth: Truth = "*" in (token.text for token in item.tokens)
            try:
                truth = truth or any(matcher(p, self.steps)(known(subject)) for p in patterns)
            except NotKnown as error:
                truth = error.causes
            if truth is not False:
                taken = functools.partial(self._case_bodies, subject, items[index:])
                other = functools.partial(self._case_items, subject, items[index + 1 :])
                self.branch(truth, taken, other)
                return
        self.state.status = True

    def _case_bodies(self, subject: Value, items: list[Statement]) -> None:
        self.run(items[0].blocks[0])
        if items[0].tokens[-1].kind == ";&" and items[1:]:
            self._case_bodies(subject, items[1:])
        elif items[0].tokens[-1].kind == ";;&":
            self._case_items(subject, items[1:])

    def _iteration(self, body: list[Statement], then: Action = tuple) -> None:
        with self.landing("continue"):
            self.run(body)
        then()

    def _for_statement(self, statement: Statement) -> None:
        keyword, variable, *words = statement.tokens
        values = [value for word in words[1:] for value in self.fields(word.parts)]

        def once(value: Value) -> None:
            self.set(variable.text, value)
            self._iteration(statement.blocks[0])

        doubtful = 0
        with self.landing("break"):
            for value in values if words else self.state.arguments:
                globbed = any(p.mode != "quoted" and "*" in searchable([p]) for p in value)
                waited = doubtful == _MOST_WAITS  # one more round then stands for all the rest
                if globbed or waited or keyword.text == "select":
                    value = unknown(f"${variable.text}", variable.location)
                sure, pending = not stands_for_many(value), len(self._pending)
                self.branch(sure or causes_of(value), functools.partial(once, value))
                if waited:
                    break
                doubtful += any(p.jump.kind == "break" for p in self._pending[pending:])

    def _c_style_for_statement(self, statement: Statement) -> None:
        clauses: list[list[Piece | Expansion]] = [[]]
        for part in statement.tokens[1].parts:
            if isinstance(part, Expansion) or part.unknown:
                clauses[-1].append(part)
                continue
            first, *others = part.text.split(";")
            clauses[-1].append(Piece(first))
            clauses += [[Piece(text)] for text in others]
        start, condition, step = map(tuple, [*clauses, [], []][:3])

        def holds() -> Truth:
            expression = self.value(condition)
            return not searchable(expression).strip() or self.is_nonzero(expression)

        self.number(self.value(start))
        self._loop(holds, statement.blocks[0], lambda: self.number(self.value(step)))

    def is_nonzero(self, expression: Value) -> Truth:
        number = self.number(expression)
        return causes_of(number) or searchable(number) != "0"

    def _while_statement(self, statement: Statement) -> None:
        *condition, body = statement.blocks[0]
        until, outer, self.input = statement.tokens[0].text == "until", self.input, None
        endless = [token.text for s in condition for token in s.tokens] in (["true"], [":"])

        def holds() -> Truth:
            return negated(self.run(condition)) if until else self.run(condition)

        self._loop(holds, [body], endless=endless)
        self.input = outer

    def _loop(
        self,
        holds: Callable[[], Truth],
        body: list[Statement],
        step: Action = tuple,
        endless: bool = False,
    ) -> None:
        """A loop that waits or retries is followed twice, so that what it changes is unknown."""
        doubtful = 0
        with self.landing("break"):
            while doubtful < 2:
                before, pending = self._copy(self.state), len(self._pending)
                if (truth := holds()) is False:
                    break
                self.branch(truth, lambda: self._iteration(body, step))
                doubtful += truth is not True or (endless and len(self._pending) > pending)
                if self.state == before:
                    break
        self.state.status = True
