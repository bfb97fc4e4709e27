"""Run a function down each of its paths, noting the answers that led there."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

_MOST_BRANCHES = 20_000
"""Over all paths of a function, which bounds the time that it takes."""
_DEEPEST = 80
"""Ends a loop whose condition is never settled."""

Test = Literal["kind", "==", ">=", ">", "multiple of", "holds", "empty"]


class Question(NamedTuple):
    """Something about one field of a file. Its answer is a truth, or the index of a kind."""

    field: str
    test: Test
    operand: Any = None


Answers = dict[Question, int]
Oracle = Callable[[Question], int]


class Unrecordable(BaseException):
    """The path depends on something that a schema cannot ask. No `except Exception` may hide it."""


class TooManyPaths(Exception):
    pass


class Path:
    """One run, which takes the branches of `script` and from there on always the first."""

    def __init__(self, script: list[int], oracle: Oracle | None) -> None:
        self.script, self._oracle = script, oracle
        self.answers: Answers = {}
        self.widths: list[int] = []

    def ask(self, question: Question, width: int = 2) -> int:
        if question not in self.answers:
            self.answers[question] = self._oracle(question) if self._oracle else self._branch(width)
        return self.answers[question]

    def guess(self) -> bool:
        """A condition that a schema cannot state. Both ways are run, and neither is noted."""
        return bool(self._branch(2))

    def _branch(self, width: int) -> int:
        depth = len(self.widths)
        if depth == _DEEPEST:
            raise Unrecordable
        self.widths.append(width)
        if depth == len(self.script):
            self.script.append(0)
        return self.script[depth]


def explore(
    run: Callable[[Path], bool], oracle: Oracle | None = None
) -> Iterator[tuple[Answers, bool | None]]:
    """The answers and the result of every path; None where it could not be followed to its end.

    With an `oracle`, which answers for one file, only guesses branch.
    """
    script: list[int] = []
    branches = 0
    while branches < _MOST_BRANCHES:
        path = Path(script, oracle)
        try:
            result = run(path)
        # Built-in functions refuse stand-ins, and a rule may count on an earlier one's checks.
        except (Unrecordable, Exception):
            result = None
        yield path.answers, result
        branches += len(path.widths)
        while script and script[-1] + 1 == path.widths[len(script) - 1]:
            script.pop()
        if not script:
            return
        script[-1] += 1
    raise TooManyPaths
