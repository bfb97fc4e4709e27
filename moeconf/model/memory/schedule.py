"""The micro-batches whose activations a pipeline rank holds at once."""

import functools
from typing import NamedTuple


class Moment(NamedTuple):
    """A rank between a forward pass and the backward pass that follows it."""

    in_flight: tuple[int, ...]
    """The micro-batches that each of its chunks holds."""
    at_work: tuple[int, int]
    """The chunks of those two passes."""


@functools.lru_cache(maxsize=4096)
def moments(later_ranks: int, chunks: int, group: int, micro_batches: int) -> tuple[Moment, ...]:
    """The moments of Megatron's 1F1B schedules at which a rank can be fullest.

    An interleaved rank runs `group` micro-batches through each of its chunks in turn.
    """
    if chunks == 1:
        return (Moment((min(later_ranks + 1, micro_batches),), (0, 0)),)
    warmup = 2 * later_ranks + (chunks - 1) * group
    order = [
        chunk
        for start in range(0, micro_batches, group)
        for chunk in range(chunks)
        for _ in range(min(group, micro_batches - start))
    ]
    held, found = [0] * chunks, []
    for step, chunk in enumerate(order):
        held[chunk] += 1
        if step >= warmup or step == len(order) - 1:
            backward = chunks - 1 - order[max(0, step - warmup)]
            found.append(Moment(tuple(held), (chunk, backward)))
            held[backward] -= 1
    # While the same two chunks work, memory moves in a straight line, so only its ends count.
    ends = [
        moment
        for i, moment in enumerate(found)
        if not 0 < i < len(found) - 1
        or not found[i - 1].at_work == moment.at_work == found[i + 1].at_work
    ]
    return tuple(dict.fromkeys(ends))
