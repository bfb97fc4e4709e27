"""The pipeline layout language: `Et*3|(tt|)*29,m|L`, or the same as a list of lists."""

import functools
import re
from typing import NamedTuple

from moeconf.config.declare import MAX_LAYERS
from moeconf.config.plain import show

LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
_LONGEST = 4 * MAX_LAYERS
"""Room for the most layers and MTP layers, each on a stage of its own."""

# Groups are repeated first and single letters after them, so a group cannot hold another.
_REPEATS = (r"\(([^()]+)\)\*([0-9]{1,9})", r"(.)\*([0-9]{1,9})")


class LayoutError(ValueError):
    """The value is not written in the layout language, or is too large."""


class PipelineLayout(NamedTuple):
    """What each stage holds, as a string of `LETTERS`, in the order in which tokens pass.

    Stages go round the ranks: stage `i` is virtual stage `i // pp` of pipeline rank `i % pp`.
    """

    stages: tuple[str, ...]

    @property
    def layers(self) -> str:
        """All stages' letters in one string."""
        return "".join(self.stages)


def parse_layout(layout: str | list[list[str]]) -> PipelineLayout:
    """Read either form. Whether it suits a model is for the rules to say."""
    if isinstance(layout, str):
        return _from_text(layout)
    return PipelineLayout(tuple("".join(map(_letter, stage)) for stage in layout))


def _letter(name: str) -> str:
    letter = LETTERS.get(name.strip().lower())
    if letter is None:
        raise LayoutError(f"{show(name)} is none of {', '.join(LETTERS)}")
    return letter


@functools.lru_cache(maxsize=8)
def _from_text(text: str) -> PipelineLayout:
    text = text.replace(",", "")
    for pattern in _REPEATS:
        growth = sum(len(part) * int(n) - len(part) for part, n in re.findall(pattern, text))
        if len(text) + growth > _LONGEST:
            raise LayoutError(f"it grows past the limit of {MAX_LAYERS:,} layers")
        text = re.sub(pattern, lambda repeat: repeat[1] * int(repeat[2]), text)
    if stray := re.search(r"[^EtmL|]", text):
        if stray[0] in "()":
            raise LayoutError("parentheses must be followed by *count, and cannot be nested")
        raise LayoutError(f"{show(stray[0])} is none of E, t, m, L and |")
    return PipelineLayout(tuple(text.split("|")))
