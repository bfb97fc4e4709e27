"""The micro-batches whose activations a pipeline rank holds at once."""

import functools
import operator

Moment = tuple[tuple[int, ...], tuple[int, int]]
"""A rank between a forward pass and the backward pass that follows it: the micro-batches that each
of its chunks holds, and the chunks of those two passes."""


@functools.lru_cache(maxsize=4096)
def moments(later_ranks: int, chunks: int, group: int, micro_batches: int) -> tuple[Moment, ...]:
    """The moments of Megatron's 1F1B schedules at which a rank can be fullest.

    An interleaved rank runs `group` micro-batches through each of its chunks in turn.
    """
    if chunks == 1:
        return (((min(later_ranks + 1, micro_batches),), (0, 0)),)
    order, turns, passed = _order(chunks, group, micro_batches)
    last = len(order) - 1
    warmup = min(2 * later_ranks + (chunks - 1) * group, last)
    if micro_batches % group == 0:  # then every round is like the first
        last = min(last, warmup + chunks * group)
    # While the same two chunks work, memory moves in a straight line, so only its ends count.
    ends = {turn + shift for turn in turns for shift in (-1, 0, warmup - 1, warmup)}
    found: dict[Moment, None] = {}
    for step in sorted(ends.intersection(range(warmup, last)) | {last}):
        held = tuple(map(operator.sub, passed[step + 1], reversed(passed[step - warmup])))
        found[held, (order[step], chunks - 1 - order[step - warmup])] = None
    return tuple(found)


@functools.lru_cache(maxsize=16)
def _order(
    chunks: int, group: int, micro_batches: int
) -> tuple[list[int], list[int], list[tuple[int, ...]]]:
    """The chunk of each forward pass, the passes at which it changes, and how many micro-batches
    each chunk has had before each pass. The backward passes take the chunks in reverse."""
    order: list[int] = []
    turns, counts, passed = [], [0] * chunks, [(0,) * chunks]
    for start in range(0, micro_batches, group):
        for chunk in range(chunks):
            turns.append(len(order))
            order += [chunk] * min(group, micro_batches - start)
    for chunk in order:
        counts[chunk] += 1
        passed.append(tuple(counts))
    return order, turns, passed
