"""Boil the paths of a rule down to a few cases, in each of which the rule is sure to fail."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from moeconf.rules.declare import Rule
from moeconf.rules.reference import examples
from moeconf.schema.kinds import ABSENT, Kinds
from moeconf.schema.paths import Answers, Question, TooManyPaths, explore
from moeconf.schema.recording import breaks

Demands = dict[Question, frozenset[int]]
"""The answers that each question may have."""
Case = dict[str, Demands]
"""What must hold of each field."""


class Recording(NamedTuple):
    cases: list[Case]
    complete: bool
    """Whether the cases hold wherever the rule fails, and not only somewhere that it does."""


class _Paths:
    """Some paths, of which any subset is the bits of a number."""

    def __init__(self, paths: list[Answers]) -> None:
        self.all = (1 << len(paths)) - 1
        self._answering: dict[Question, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for index, answers in enumerate(paths):
            for question, answer in answers.items():
                self._answering[question][answer] |= 1 << index

    def meeting(self, demands: Demands) -> int:
        """The paths that some file within `demands` could take."""
        paths = self.all
        for question, allowed in demands.items():
            for answer, answering in self._answering[question].items():
                if answer not in allowed:
                    paths &= ~answering
        return paths

    def within(self, demands: Demands) -> int:
        """The paths that only files within `demands` take."""
        paths = self.all
        for question, allowed in demands.items():
            paths &= _union(self._answering[question].get(answer, 0) for answer in allowed)
        return paths


def record(rule: Rule, kinds: Kinds) -> Recording | None:
    """None if the rule has too many paths, or if even its failing example cannot be followed."""
    if rule.check is None or (pair := examples(rule, kinds.release.minor)) is None:
        return None
    run = functools.partial(breaks, rule, kinds)
    try:
        if not all(
            failed for _, failed in explore(run, functools.partial(_look_up, kinds, pair[0]))
        ):
            return None
        paths = list(explore(run))
    except TooManyPaths:
        return None
    failing = [answers for answers, failed in paths if failed]
    targets, others = _Paths(failing), _Paths([answers for answers, failed in paths if not failed])

    found: list[tuple[Demands, int]] = []
    covered = 0
    for index, answers in enumerate(failing):
        demands = {question: frozenset([answer]) for question, answer in answers.items()}
        # After a guess, the same answers may lead to a pass as well.
        if not covered >> index & 1 and not others.meeting(demands):
            demands = _widened(demands, others, kinds)
            found.append((demands, targets.within(demands)))
            covered |= found[-1][1]
    for entry in list(found):
        if _union(other[1] for other in found if other is not entry) == covered:
            found.remove(entry)
    followed = all(failed is not None for _, failed in paths)
    return Recording(
        [_by_field(demands) for demands, _ in found], followed and covered == targets.all
    )


def _widened(demands: Demands, others: _Paths, kinds: Kinds) -> Demands:
    """Demand as little as still keeps out every one of `others`."""
    for question in reversed(list(demands)):
        rest = {other: allowed for other, allowed in demands.items() if other != question}
        # Other questions about a field make sense only for the kind that they were asked of.
        if question.test == "kind" and any(other.field == question.field for other in rest):
            continue
        if not others.meeting(rest):
            demands = rest
        elif question.test == "kind":
            every = range(len(kinds.of(question.field)))
            safe = (k for k in every if not others.meeting(rest | {question: frozenset([k])}))
            demands = demands | {question: frozenset(safe)}
    return demands


def _by_field(demands: Demands) -> Case:
    case: Case = defaultdict(dict)
    for question, allowed in demands.items():
        case[question.field][question] = allowed
    return dict(case)


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def holds_if_absent(kinds: Kinds, name: str, demands: Demands) -> bool:
    """Whether a file without the key meets a case's demands of that field."""
    if ABSENT in kinds.of(name):
        return kinds.of(name).index(ABSENT) in demands[Question(name, "kind")]
    return not kinds.fields[name].required and _meets(kinds, kinds.fields[name].default, demands)


def _look_up(kinds: Kinds, config: dict[str, Any], question: Question) -> int:
    field = kinds.fields[question.field]
    if field.name in config:
        return int(_answer(kinds, question, field.check(config[field.name])))
    own = kinds.of(field.name)
    return own.index(ABSENT) if ABSENT in own else int(_answer(kinds, question, field.default))


def _meets(kinds: Kinds, value: Any, demands: Demands) -> bool:
    # The kind comes first, so the other questions meet only values that they suit.
    return all(_answer(kinds, question, value) in allowed for question, allowed in demands.items())


def _answer(kinds: Kinds, question: Question, value: Any) -> Any:
    match question.test:
        case "kind":
            return kinds.index(question.field, value)
        case "==":
            return (tuple(value) if isinstance(value, list) else value) == question.operand
        case ">=":
            return value >= question.operand
        case ">":
            return value > question.operand
        case "multiple of":
            return value % question.operand == 0
        case "holds":
            return question.operand in value
        case "empty":
            return not value
