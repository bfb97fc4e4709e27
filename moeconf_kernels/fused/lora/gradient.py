"""For each expert, `wide[its rows].T @ thin[its rows]`; zero for one without rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.interpreter import dot, loop_bound, store


class Job(NamedTuple):
    """What is fixed when the kernel is compiled. The result is seen as [experts, rank, size]."""

    first_program: int
    programs: int
    experts: int
    rank: int
    size: int
    by_expert: int
    by_rank: int
    by_size: int
    padded_rank: int
    top_k: int
    gather: bool
    """`wide` has a row for each token."""
    tile_ranks: int
    tile_size: int
    tile_rows: int
    stages: int
    tf32: bool


@triton.jit
def gradient(
    wide0: tl.tensor,
    thin0: tl.tensor,
    out0: tl.tensor,
    wide1: tl.tensor,
    thin1: tl.tensor,
    out1: tl.tensor,
    wide2: tl.tensor,
    thin2: tl.tensor,
    out2: tl.tensor,
    wide3: tl.tensor,
    thin3: tl.tensor,
    out3: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    JOB0: tl.constexpr,
    JOB1: tl.constexpr,
    JOB2: tl.constexpr,
    JOB3: tl.constexpr,
) -> None:
    _take_part(wide0, thin0, out0, slot_of_row, table, JOB0)
    _take_part(wide1, thin1, out1, slot_of_row, table, JOB1)
    _take_part(wide2, thin2, out2, slot_of_row, table, JOB2)
    _take_part(wide3, thin3, out3, slot_of_row, table, JOB3)


@triton.jit
def _take_part(
    wide: tl.tensor,
    thin: tl.tensor,
    out: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    if out is not None:
        index = tl.program_id(0) - JOB.first_program
        if (index >= 0) & (index < JOB.programs):
            _compute_tile(wide, thin, out, slot_of_row, table, index, JOB)


@triton.jit
def _compute_tile(
    wide: tl.tensor,
    thin: tl.tensor,
    out: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = JOB.padded_rank // JOB.tile_ranks
    TILES: tl.constexpr = JOB.programs // JOB.experts
    if JOB.gather:  # all experts read the same columns of the tokens at once, from the L2 cache
        turn, part = index % JOB.experts, index // JOB.experts
    else:
        turn, part = index // TILES, index % TILES
    tile = schedule.listed_wgrad_tile(table, turn, True, 1, 1)
    place = part // ACROSS * JOB.tile_size + tl.arange(0, JOB.tile_size)
    rank = (part % ACROSS * JOB.tile_ranks + tl.arange(0, JOB.tile_ranks))[None, :]
    lane = tl.arange(0, JOB.tile_rows)

    total = tl.full((JOB.tile_size, JOB.tile_ranks), 0, tl.float32)
    for done in tl.range(0, loop_bound(tile.count), JOB.tile_rows, num_stages=JOB.stages):
        row, present = tile.start + done + lane, lane < tile.count - done
        if JOB.gather:
            origin = tl.load(slot_of_row + row, present, other=0).to(tl.uint32) // JOB.top_k
        else:
            origin = row
        mask = present[:, None]
        if JOB.size % JOB.tile_size != 0:
            mask = mask & (place < JOB.size)[None, :]
        lefts = wide + origin.to(tl.int64)[:, None] * JOB.size + place[None, :]
        rights = thin + row.to(tl.int64)[:, None] * JOB.padded_rank + rank
        left, right = tl.load(lefts, mask, other=0.0), tl.load(rights, present[:, None], other=0.0)
        total = dot(left.T, right, total, JOB.tf32)

    matrix = out + tile.expert.to(tl.int64) * JOB.by_expert
    at = place.to(tl.int64)[:, None] * JOB.by_size + rank.to(tl.int64) * JOB.by_rank
    store(matrix + at, total, (place < JOB.size)[:, None] & (rank < JOB.rank))
