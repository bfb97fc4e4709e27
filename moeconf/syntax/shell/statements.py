"""Lists, pipelines, `if`, `case` and the loops."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence

from moeconf.syntax.commands import Causes
from moeconf.syntax.shell.arrays import as_array, as_single
from moeconf.syntax.shell.conditions import combined
from moeconf.syntax.shell.control import Action, Control, Jump, nothing
from moeconf.syntax.shell.state import REFERENCE, Function, State
from moeconf.syntax.shell.streams import ERRORS, INPUT, OUTPUT
from moeconf.syntax.shell.syntax import Statement
from moeconf.syntax.shell.tokens import Expansion, Parts, Token
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Piece,
    Status,
    Truth,
    Value,
    causes_of,
    known,
    negated,
    searchable,
    stands_for_many,
    status_of,
    together,
    truth_of,
    unknown,
    unknown_words,
)

_MOST_WAITS = 8
"""Rounds of a loop that may each have been the last, as when it waits for a server."""
_MOST_ENDLESS_ROUNDS = 512
"""Rounds of `while true`. One that starts a program counts as many."""
_BUSY_ROUND = 32
_CAN_FAIL = ("command", "pipeline", "subshell")
_AFTER_ANY_COMMAND = ("DEBUG", "RETURN")


class Statements(Control):
    def command(self, tokens: list[Token]) -> Status:
        raise NotImplementedError

    def run(self, block: list[Statement]) -> Status:
        for statement in block:
            self.location = statement.tokens[0].location if statement.tokens else self.location
            self.spend(1)
            if statement.kind == "command":
                self.set_status(self.command(statement.tokens))
            elif statement.redirections:
                with self.streams.scope():
                    self.redirect(statement.redirections, in_child=statement.kind == "subshell")
                    getattr(self, f"_{statement.kind}")(statement)
            else:
                getattr(self, f"_{statement.kind}")(statement)
            if statement.kind in _CAN_FAIL and (self.state.traps or self.state.status != 0):
                self._after_command()
        return self.state.status

    def run_lines(self, lines: list[list[Statement]]) -> Status:
        for line in lines:
            with self.landing("abort"):
                self.run(line)
        return self.state.status

    def redirect(self, tokens: Sequence[Token], in_child: Truth = False) -> None:
        """A redirection can assign, as `<<< $((N=1))` does. That is lost if a child performs it."""
        may_assign = in_child and any(map(_may_assign, tokens))
        before = self.copy_of(self.state) if may_assign else None
        for token in tokens:
            self.streams.redirect(token.operator, self.value(token.parts))
        if before is None or before.variables == self.state.variables:
            return

        def undo() -> None:
            self.state.variables, self.state.attributes = before.variables, before.attributes

        is_decided = self.guards.is_decided
        self.branch(in_child, undo)
        self.guards.is_decided = is_decided

    def _after_command(self) -> None:
        """Run the traps that may go off, and follow `set -e`."""
        for signal, handler in self.state.traps:
            if signal in _AFTER_ANY_COMMAND or (signal != "EXIT" and self.state.status != 0):
                programs = len(self.started)
                self.may_run(handler)
                del self.started[programs:]
        status, exits = self.state.status, self.state.options.get("errexit", False)
        if status == 0 or exits is False or self.is_tested:
            return
        if exits is True and isinstance(status, int):
            self.guards.stop_at(self.location)
            raise Jump("exit", self.location)
        self.may_exit(status if isinstance(status, tuple) else UNMODELLED)
        if exits is True:  # the script goes on only if the command has succeeded
            self.state.status = 0

    def _compound_statement(self, statement: Statement) -> None:
        self.run(statement.blocks[0])

    _do_group = _else_clause = _compound_statement

    def _subshell(self, statement: Statement) -> None:
        with self.nested(loops=0):
            self.isolated(functools.partial(self.run, statement.blocks[0]))

    def _background(self, statement: Statement) -> None:
        """Nobody knows in which order it prints, or when it ends."""
        first = len(self.started)
        if self.captured(functools.partial(self.run, statement.blocks[0])):
            self.streams.write_unknown()
        for started in self.started[first:]:
            started.is_certain = False
        self.state.status = 0

    def _negated_command(self, statement: Statement) -> None:
        truth = truth_of(self.tested(statement.blocks[0]))
        self.state.status = status_of(negated(truth))

    def _pipeline(self, statement: Statement) -> None:
        *stages, last = statement.blocks[0]
        statuses, before = [], self.state.status
        with self.streams.scope():
            for stage, sign in zip(stages, statement.tokens, strict=False):
                output = self.captured(functools.partial(self._stage, stage, sign.kind == "|&"))
                statuses.append(self.state.status)
                self.streams.keys[INPUT], self.state.status = self.streams.pipe(output), before
            in_this_shell = functools.partial(self.tested, [last])
            in_a_subshell = functools.partial(self.isolated, functools.partial(self._stage, last))
            is_decided = self.guards.is_decided
            self.branch(self.state.options.get("lastpipe", False), in_this_shell, in_a_subshell)
            self.guards.is_decided = is_decided
        failures = [status for status in (*statuses, self.state.status) if status != 0]
        if failures and (counts := self.state.options.get("pipefail")):
            self.state.status = failures[-1] if counts is True else counts

    def _stage(self, stage: Statement, with_errors: bool = False) -> None:
        if with_errors:
            self.streams.keys[ERRORS] = self.streams.keys[OUTPUT]
        stop = self.guards.stop
        self.run([stage])
        self.guards.stop = stop

    def _list(self, statement: Statement) -> None:
        self.tested(statement.blocks[0])
        steps = list(zip(statement.tokens, statement.blocks[1:], strict=False))
        for sign, group in itertools.groupby(steps, key=lambda step: step[0].kind):
            self._chain(sign == "&&", [block for _, block in group], statement.blocks[-1])

    def _chain(
        self, on_success: bool, blocks: list[list[Statement]], last: list[Statement]
    ) -> None:
        """In `a && b && c`, c sees what b has done even if nobody knows whether a succeeds."""
        for index, block in enumerate(blocks):
            truth = truth_of(self.state.status)
            goes_on = truth if on_success else negated(truth)
            if not isinstance(goes_on, bool):
                rest = functools.partial(self._go_on, on_success, blocks[index:], last)
                succeed = functools.partial(self.set_status, 0)
                self.branch(goes_on, rest, nothing if on_success else succeed)
                return
            self.branch(
                goes_on, functools.partial(self.run if block is last else self.tested, block)
            )

    def _go_on(
        self, on_success: bool, blocks: list[list[Statement]], last: list[Statement]
    ) -> None:
        if on_success:
            self.state.status = 0
        (self.run if blocks[0] is last else self.tested)(blocks[0])
        self._chain(on_success, blocks[1:], last)

    def _function_definition(self, statement: Statement) -> None:
        name = next(token.text for token in statement.tokens if token.text != "function")
        self.spend(len(self.state.functions) / 200)
        self.state.functions = {**self.state.functions, name: Function(statement, self.sourced[-1])}
        self.state.status = 0

    def _if_statement(self, statement: Statement, later: tuple[Statement, ...] = ()) -> None:
        condition, body = statement.blocks
        clauses = (*(s for s in body if s.kind.endswith("_clause")), *later)
        body = [s for s in body if not s.kind.endswith("_clause")]

        def then() -> None:
            self.state.status = 0
            self.run(body)

        def otherwise() -> None:
            if not clauses:
                self.state.status = 0
            elif clauses[0].kind == "elif_clause":
                self._if_statement(clauses[0], clauses[1:])
            else:
                self.run([clauses[0]])

        self.branch(truth_of(self.tested(condition)), then, otherwise)

    def _case_statement(self, statement: Statement) -> None:
        blanks = len(self.guards.blanks)
        subject = self.value(statement.tokens[1].parts)
        self.guards.end_test(blanks)
        self._case_items(subject, statement.blocks[0])

    def _case_items(self, subject: Value, items: list[Statement], has_run: bool = False) -> None:
        for index, item in enumerate(items):
            truth: Truth = False
            for token in item.tokens:
                if token.kind == "word" and truth is not True:
                    truth = combined(truth, self._matches(subject, token), decisive=True)
            if truth is not False:
                taken = functools.partial(self._case_bodies, subject, items[index:])
                other = functools.partial(self._case_items, subject, items[index + 1 :], has_run)
                is_decided = isinstance(truth, bool) and not causes_of(subject)
                self.branch(truth, functools.partial(taken, is_decided), other)
                return
        if not has_run:
            self.state.status = 0

    def _matches(self, subject: Value, pattern: Token) -> Truth:
        if pattern.text == "*":
            return True
        try:
            return self.patterns().matcher(self.value(pattern.parts))(known(subject))
        except NotKnown as error:
            return error.causes

    def _case_bodies(self, subject: Value, items: list[Statement], is_decided: bool) -> None:
        self.guards.is_decided = is_decided
        if items[0].blocks[0]:
            self.run(items[0].blocks[0])
        else:
            self.state.status = 0
        if items[0].tokens[-1].kind == ";&" and items[1:]:
            self._case_bodies(subject, items[1:], is_decided)
        elif items[0].tokens[-1].kind == ";;&":
            self._case_items(subject, items[1:], has_run=True)

    def _round(self, body: list[Statement], then: Action = nothing) -> None:
        with self.nested(loops=self.loops + 1), self.landing("continue"):
            self.run(body)
        then()

    def _any_number_of_rounds(self, one_round: Action) -> None:
        """Repeat a round that may not run, until it leaves nothing more unknown.

        The programs of the last round then stand for those of all.
        """
        programs, before, outline = len(self.started), None, _known_outline(self.state)
        while outline != before:
            del self.started[programs:]
            self.spend(len(self.state.variables) / 10)
            one_round()
            before, outline = outline, _known_outline(self.state)

    def _for_statement(self, statement: Statement) -> None:
        keyword, variable, *words = statement.tokens
        values = [value for word in words[1:] for value in self.fields(word.parts)]
        values = values if words else list(self.state.arguments)
        if keyword.text == "select":
            values = [unknown_words(f"${variable.text}", variable.location)]

        def once(value: Value) -> None:
            if self.state.has(variable.text, REFERENCE):
                self.state.variables[variable.text] = value
            else:
                self.set(variable.text, value)
            self._round(statement.blocks[0])

        def perhaps(value: Value) -> None:
            one_round = functools.partial(once, value)
            self._any_number_of_rounds(lambda: self.branch(causes_of(value), one_round))

        waits = 0
        if not values:
            self.state.status = 0
        with self.landing("break"):
            for value in values:
                pending = len(self.pending)
                if waits == _MOST_WAITS:
                    perhaps(unknown(f"${variable.text}", variable.location))
                    break
                if stands_for_many(value):
                    perhaps(as_single(value))
                else:
                    once(value)
                if any(each.jump.kind == "break" for each in self.pending[pending:]):
                    waits += 1

    def _c_style_for_statement(self, statement: Statement) -> None:
        start, condition, step = _clauses(statement.tokens[1].parts)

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
        is_until = statement.tokens[0].text == "until"
        is_endless = [token.text for s in condition for token in s.tokens] in (["true"], [":"])

        def holds() -> Truth:
            with self.nested(loops=self.loops + 1):
                truth = truth_of(self.tested(condition))
            return negated(truth) if is_until else truth

        self._loop(holds, [body], is_endless=is_endless)

    def _loop(
        self,
        holds: Callable[[], Truth],
        body: list[Statement],
        step: Action = nothing,
        is_endless: bool = False,
    ) -> None:
        """Rounds are followed one by one for as long as their number seems to be known."""
        one_round = functools.partial(self._round, body, step)
        status: Status = 0
        waits, rounds, first = 0, 0, len(self.pending)
        with self.landing("break"):
            while True:
                before = self.copy_of(self.state)
                if (truth := holds()) is False:
                    break
                most_waits = 1 if is_endless else _MOST_WAITS
                if truth is not True or waits >= most_waits or rounds > _MOST_ENDLESS_ROUNDS:
                    self._unknown_rounds(truth, holds, one_round, first)
                    status = UNMODELLED
                    break
                pending, programs = len(self.pending), len(self.started)
                one_round()
                status = self.state.status
                if self.state == before:
                    break
                exits = {each.jump.kind for each in self.pending[pending:]}
                if "break" in exits or (is_endless and exits):
                    waits += 1
                if is_endless:
                    rounds += _BUSY_ROUND if len(self.started) > programs else 1
            self.state.status = status

    def _unknown_rounds(
        self, truth: Truth, holds: Callable[[], Truth], one_round: Action, first: int
    ) -> None:
        causes: Causes = truth if isinstance(truth, tuple) else ()
        causes = together([*causes, *(c for p in self.pending[first:] for c in p.causes)])

        def round_and_test() -> None:
            one_round()
            holds()

        self._any_number_of_rounds(lambda: self.branch(causes or UNMODELLED, round_and_test))


def _may_assign(redirection: Token) -> bool:
    names_a_descriptor = redirection.operator.startswith("{")
    return names_a_descriptor or any(isinstance(part, Expansion) for part in redirection.parts)


def _clauses(parts: Parts) -> list[Parts]:
    """The three expressions of `for ((...))`."""
    clauses: list[list[Piece | Expansion]] = [[]]
    for part in parts:
        if isinstance(part, Expansion) or part.unknown:
            clauses[-1].append(part)
            continue
        first, *others = part.text.split(";")
        clauses[-1].append(Piece(first))
        clauses += [[Piece(text)] for text in others]
    return [tuple(clause) for clause in [*clauses, [], []][:3]]


def _known_outline(state: State) -> list[object]:
    """What is known of a state, up to the first unknown part of each value."""

    def start_of(values: list[Value]) -> str:
        texts = (HOLE * 2 if stands_for_many(value) else searchable(value) for value in values)
        listed = "\n".join(re.sub(f"(?s)(?<=[^{HOLE}]){HOLE}.*", HOLE, text) for text in texts)
        return listed.partition(HOLE * 2)[0]

    return [
        {name: start_of(list(as_array(v).values())) for name, v in state.variables.items()},
        {key: start_of([c.text or ()]) for key, c in state.files.items() if key[-1] != HOLE},
        start_of(list(state.arguments)),
        searchable(state.folder or ()),
        bool(state.unread_code),
    ]
