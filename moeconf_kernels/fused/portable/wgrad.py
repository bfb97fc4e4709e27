"""For each expert, `by_token[its tokens].T @ by_row[its rows]`; zero for one without rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.interpreter import dot, loop_bound, store
from moeconf_kernels.fused.tiling import place_of
from moeconf_kernels.fused.tma import rows_at


class Form(NamedTuple):
    """What is fixed when the kernel is compiled."""

    height: int
    width: int
    expert_stride: int
    height_stride: int
    width_stride: int
    top_k: int
    tile_rows: int
    tile_columns: int
    tile_depth: int
    down: int
    """Tiles down one expert's gradient."""
    across: int
    tf32: bool
    accumulate: bool


@triton.jit
def wgrad(
    by_token: tl.tensor,
    by_row: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """`by_row` is a pointer or a TMA descriptor."""
    tile = schedule.listed_wgrad_tile(table, tl.program_id(0), True, FORM.down, FORM.across)
    line = tile.down * FORM.tile_rows + tl.arange(0, FORM.tile_rows)
    first = tile.across * FORM.tile_columns
    column = (first + tl.arange(0, FORM.tile_columns))[None, :]
    lane = tl.arange(0, FORM.tile_depth)
    total = tl.full((FORM.tile_rows, FORM.tile_columns), 0, tl.float32)
    for done in range(0, loop_bound(tile.count), FORM.tile_depth):
        row, present = tile.start + done + lane, lane < tile.count - done
        slot = row if slot_of_row is None else tl.load(slot_of_row + row, present, other=0)
        token = (slot.to(tl.uint32) // FORM.top_k).to(tl.int64)[:, None]
        mask = present[:, None]
        if FORM.height % FORM.tile_rows != 0:
            mask = mask & (line < FORM.height)[None, :]
        left = tl.load(by_token + token * FORM.height + line[None, :], mask, other=0.0)
        if isinstance(by_row, tl.tensor_descriptor):
            right = by_row.load(rows_at(tile.start, tile.count, 0, done, first))
            right = right.reshape(FORM.tile_depth, FORM.tile_columns)
        else:
            rows = by_row + row.to(tl.int64)[:, None] * FORM.width
            right = tl.load(rows + column, present[:, None] & (column < FORM.width), other=0.0)
        total = dot(left.T, right, total, FORM.tf32)

    out += place_of(tile.expert, places).to(tl.int64) * FORM.expert_stride
    at = line.to(tl.int64)[:, None] * FORM.height_stride + column.to(tl.int64) * FORM.width_stride
    # Not `& (tile.count > 0)`, of which the interpreter of Triton 3.9 makes no mask.
    height = tl.where(tile.count > 0, FORM.height, 0) if FORM.accumulate else FORM.height
    inside = (line < height)[:, None] & (column < FORM.width)
    if FORM.accumulate:
        total += tl.load(out + at, inside, other=0.0).to(tl.float32)
    store(out + at, total, inside)
