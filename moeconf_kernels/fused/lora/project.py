"""Rows times their expert's factor, down to the rank."""

from typing import NamedTuple

import triton
import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.interpreter import dot, store


class Form(NamedTuple):
    """What is fixed when the kernel is compiled. The factor is [experts or 1, rank, depth]."""

    experts: int
    rank: int
    depth: int
    by_expert: int
    """0 for a shared factor."""
    by_rank: int
    by_depth: int
    top_k: int
    gather: bool
    tile_ranks: int
    tile_depth: int
    tf32: bool


@triton.jit
def project(
    source: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    weighted: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """With the routing `weights`, the result times those goes to `weighted` as well."""
    ACROSS: tl.constexpr = FORM.rank // FORM.tile_ranks
    tile = schedule.listed_row_tile(table, tl.program_id(0), True, FORM.experts, ACROSS)
    if tile.count > 0:
        lane = tl.arange(0, schedule.TILE_ROWS)[:, None]
        row, present = tile.start + lane, lane < tile.count
        slot = row if slot_of_row is None else tl.load(slot_of_row + row, present, other=0)
        origin = slot // FORM.top_k if FORM.gather else row
        rank = (tile.across * FORM.tile_ranks + tl.arange(0, FORM.tile_ranks))[None, :]
        depth = tl.arange(0, FORM.tile_depth)
        lefts = source + origin.to(tl.int64) * FORM.depth + depth[None, :]
        matrix = factor + tile.expert.to(tl.int64) * FORM.by_expert
        rights = matrix + rank * FORM.by_rank + depth[:, None] * FORM.by_depth

        total = tl.full((schedule.TILE_ROWS, FORM.tile_ranks), 0, tl.float32)
        for done in range(0, FORM.depth, FORM.tile_depth):
            remaining = FORM.tile_depth if FORM.depth % FORM.tile_depth == 0 else FORM.depth - done
            deep = depth < remaining
            left = tl.load(lefts + done, present & deep[None, :], other=0.0)
            right = tl.load(rights + done * FORM.by_depth, deep[:, None], other=0.0)
            total = dot(left, right, total, FORM.tf32)

        total *= scale
        at = row.to(tl.int64) * FORM.rank + rank
        store(out + at, total, present)
        if weights is not None:
            weight = tl.load(weights + slot, present, other=0.0).to(tl.float32)
            store(weighted + at, total * weight, present)
