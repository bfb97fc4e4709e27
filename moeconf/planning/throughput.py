"""What a step's time comes to: tokens a second, model FLOP utilisation and days."""

import re
from typing import Any, NamedTuple

from moeconf.config.plain import show


class MeasuredError(NamedTuple):
    """How far the estimate was from the published throughputs of tuned layouts."""

    runs: int
    usual: float
    runs_within_usual: int
    worst: float

    def __str__(self) -> str:
        return (
            f"{self.runs_within_usual} of {self.runs} published runs were within "
            f"{self.usual:.0%} of their estimate, and the worst was {self.worst:.0%} off"
        )


ERROR = MeasuredError(runs=19, usual=0.3, runs_within_usual=17, worst=0.48)
"""docs/evidence.md has the runs."""

_SECONDS_A_DAY = 86_400
_MOST_TOKENS = 1e18
_THOUSANDS = {"": 0, "k": 1, "m": 2, "b": 3, "g": 3, "t": 4}
_THOUSANDS |= {"thousand": 1, "million": 2, "billion": 3, "trillion": 4}
_COUNT = re.compile(
    r"(?P<number>(?:\d{1,3}(?:[,_]\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?P<exponent>e\+?\d+)?"
    rf" ?(?P<unit>{'|'.join(_THOUSANDS)})(?: ?tokens)?"
)


class Throughput(NamedTuple):
    tokens_per_second: float
    """Of the whole job."""
    mfu: float
    """The model's operations over the GPUs' dense 16-bit rate, whatever the job's precision."""

    def days(self, tokens: float) -> float:
        return tokens / self.tokens_per_second / _SECONDS_A_DAY

    def as_json(self, tokens: float | None) -> dict[str, Any]:
        days = self.days(tokens) if tokens else None
        return {**self._asdict(), "days": days, "error": ERROR._asdict()}


def token_count(given: float | str) -> float:
    """A number of tokens as people type it: 1e12, 15T, 300B or 2,000,000. Raises ValueError."""
    count = 0.0
    if match := _COUNT.fullmatch(str(given).strip().lower()):
        number = match["number"].replace(",", "") + (match["exponent"] or "")
        count = float(number) * 1000 ** _THOUSANDS[match["unit"]]
    if not 1 <= count <= _MOST_TOKENS:
        raise ValueError(
            f"{show(given)} is no number of tokens from 1 to 1e18; write it as 300B, 1.5T or 1e12"
        )
    return count
