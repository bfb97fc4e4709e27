"""Candidate edits that rules share. Each is a lazy proposal; the engine verifies it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, Literal

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.layers import COUNTED, EDGES

TP: Final = "tensor_model_parallel_size"
CP: Final = "context_parallel_size"
PP: Final = "pipeline_model_parallel_size"
VPP: Final = "virtual_pipeline_model_parallel_size"
EP: Final = "expert_model_parallel_size"
ETP: Final = "expert_tensor_parallel_size"
LAYOUT: Final = "pipeline_model_parallel_layout"
FIRST, LAST = EDGES
COUNT_EMBEDDING, COUNT_LOSS = COUNTED

_EVEN_SPLIT = {FIRST: None, LAST: None, LAYOUT: None, COUNT_EMBEDDING: False, COUNT_LOSS: False}
_ALONG_WITH_ONE: dict[str, Edit] = {
    TP: {"sequence_parallel": False},
    CP: {"cp_comm_type": None, "hierarchical_context_parallel_sizes": None},
    PP: {VPP: None, **_EVEN_SPLIT},
}
"""What must be switched off when a size drops to 1."""
_LARGEST_SIZE = 1024
_MOST_SIZES = 6


def changes(c: Subject, edit: Edit) -> dict[str, Any]:
    """`edit`, less the values that the config was given already."""
    return {name: new for name, new in edit.items() if getattr(c.given, name, new) != new}


def near(current: int, fits: Callable[[int], bool]) -> list[int]:
    """A few other sizes that fit, the least disruptive first.

    Divisors of the current size lead, because they tile any GPU count that it tiles. Powers of two
    follow, then 1, and then the rest.
    """

    def tier(size: int) -> int:
        if size == 1:
            return 2
        if current % size == 0:
            return 0
        is_power_of_two = size.bit_count() == 1
        return 1 if is_power_of_two else 3

    def disruption(size: int) -> tuple[int, float]:
        return tier(size), max(size, anchor) / min(size, anchor)

    anchor = min(current, _LARGEST_SIZE)
    sizes = [n for n in range(1, min(8 * anchor, _LARGEST_SIZE) + 1) if n != current and fits(n)]
    best = sorted(sizes, key=disruption)[:_MOST_SIZES]
    return [*best, 1] if 1 in sizes and 1 not in best else best


def resized(c: Subject, field: str, fits: Callable[[int], bool]) -> Iterator[Edit]:
    """Other values of a parallel size, for which `fits` holds."""
    sizes = near(getattr(c, field), fits)
    if field == ETP:  # experts are narrow, so they run best unsliced
        sizes.sort(key=lambda size: size > 1)
    for size in sizes:
        yield {field: size} | changes(c, _ALONG_WITH_ONE.get(field, {}) if size == 1 else {})


def dividing(c: Subject, field: str, whole: int) -> Iterator[Edit]:
    """Other values of a parallel size, which divide `whole`."""
    return resized(c, field, lambda size: whole % size == 0)


def rounded(field: str, value: int, step: int, way: Literal["nearest", "up"]) -> list[Edit]:
    """The multiples of `step` next to `value`."""
    below = value - value % step
    above = below + step
    if way == "up" or below == 0:
        return [{field: above}]
    return [{field: n} for n in sorted((above, below), key=lambda n: abs(n - value))]


def in_turn(*sources: Iterable[Edit]) -> Iterator[Edit]:
    """The best edit of each source, then the second best of each, and so on."""
    for edits in itertools.zip_longest(*sources):
        yield from filter(None, edits)


def layer_splits(c: Subject) -> Iterator[Edit]:
    """Ways to deal the same layers to the same pipeline stages, the simplest first."""
    stages, chunks = c.pipeline_model_parallel_size, c.given.virtual_pipeline_model_parallel_size
    if stages == 1:
        yield changes(c, _ALONG_WITH_ONE[PP])
        return
    for split in _splits(c.num_layers, stages, chunks, c.mtp_num_layers or 0):
        if edit := changes(c, _EVEN_SPLIT | split):
            yield edit


def _splits(layers: int, stages: int, chunks: int | None, mtp: int) -> Iterator[dict[str, Any]]:
    per_stage = chunks or 1
    slots = stages * per_stage
    if layers % slots == 0:
        yield {}
    if chunks and layers % stages == 0:
        depth = layers // stages
        yield from ({VPP: n} for n in near(chunks, lambda n: n > 1 and depth % n == 0))
    # The last stage also runs the loss, so it is the first to be relieved.
    full = -(-layers // slots) * per_stage
    missing = full * stages - layers
    if missing == per_stage:
        yield {LAST: full - missing}
    elif missing and missing % per_stage == 0:
        edges = 2 * full - missing
        last = edges // (2 * per_stage) * per_stage
        yield {FIRST: edges - last, LAST: last}
    if (layers + 1) % slots == 0:
        yield {COUNT_LOSS: True}
    if (layers + 2) % slots == 0:
        yield {COUNT_EMBEDDING: True, COUNT_LOSS: True}
    if slots <= layers + 2:
        yield {LAYOUT: _balanced_layout(layers, slots, mtp)}
    if chunks and layers % stages == 0:
        yield {VPP: None}


def _balanced_layout(layers: int, slots: int, mtp: int) -> str:
    """Deal layers as evenly as they go, with the lighter chunks at the end."""
    light, heavier = divmod(layers + 2, slots)
    counts = [light + (slot < heavier) for slot in range(slots)]
    counts[0] -= 1
    counts[-1] -= 1
    return layout_text(counts, mtp)


def layout_text(counts: list[int], mtp: int) -> str:
    """The layout whose chunks have so many layers."""
    runs = ((f"{_repeat('t', n)}|", len(list(run))) for n, run in itertools.groupby(counts[1:-1]))
    middle = "".join(chunk if times == 1 else f"({chunk})*{times}" for chunk, times in runs)
    return f"E{_repeat('t', counts[0])}|{middle}{_repeat('t', counts[-1])}{_repeat('m', mtp)}L"


def _repeat(letter: str, count: int) -> str:
    return letter * count if count < 4 else f"{letter}*{count}"
