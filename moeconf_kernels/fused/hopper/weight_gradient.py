"""For each expert, `by_token[its tokens].T @ by_row[its rows]`."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from moeconf_kernels.fused.hopper import blocks, ring, schedule
from moeconf_kernels.fused.hopper.blocks import BLOCK, TILE_COLUMNS, TILE_ROWS, Descriptor, Shared
from moeconf_kernels.fused.hopper.ring import Ring
from moeconf_kernels.fused.tiling import visit


class Form(NamedTuple):
    """What is fixed when the kernel is compiled."""

    height: int
    down: int
    """Tiles down one expert's gradient."""
    across: int
    top_k: int
    transposed: bool


@gluon.jit
def weight_gradient(
    by_token: tl.tensor,
    by_row: Descriptor,
    out: Descriptor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    FORM: gl.constexpr,
) -> None:
    stages = ring.allocate(out.dtype, True)
    upper, lower = ring.allocate_staging(out.dtype), ring.allocate_staging(out.dtype)
    gl.warp_specialize(
        [
            (_multiply, (out, table, stages, upper, FORM, gl.constexpr(0))),
            (_multiply, (out, table, stages, lower, FORM, gl.constexpr(1))),
            (_load, (by_token, by_row, slot_of_row, table, stages, FORM)),
        ],
        [4, ring.LOADER_WARPS],
        [ring.MULTIPLIER_REGISTERS, ring.LOADER_REGISTERS],
    )


@gluon.jit
def _turns(table: tl.tensor, FORM: gl.constexpr) -> tl.tensor:
    return schedule.my_turns(schedule.count_entries(table) * (FORM.down * FORM.across))


@gluon.jit
def _tile(table: tl.tensor, turn: tl.tensor, FORM: gl.constexpr) -> tuple[tl.tensor, ...]:
    """The expert, its first row and row count, and the tile's corner in its gradient."""
    index = schedule.my_tile(turn)
    expert, start, count = schedule.read_entry(table, index // (FORM.down * FORM.across))
    down, across = visit(index % (FORM.down * FORM.across), FORM.down, FORM.across)
    return expert, start, count, down * TILE_ROWS, across * TILE_COLUMNS


@gluon.jit
def _load(
    by_token: tl.tensor,
    by_row: Descriptor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    stages: Ring,
    FORM: gl.constexpr,
) -> None:
    lane = blocks.gather_lanes()
    step = 0
    for turn in range(_turns(table, FORM)):
        _, start, count, top, left = _tile(table, turn, FORM)
        slots = slot_of_row + start
        upcoming = gl.load(slots + lane, lane < count, other=-1)
        for row in range(0, count, BLOCK):
            slot = upcoming  # fetched a step early, to hide its latency
            upcoming = gl.load(slots + row + BLOCK + lane, lane < count - row - BLOCK, other=-1)
            tokens = by_token + top + (slot // FORM.top_k).to(gl.int64) * FORM.height
            landed = ring.claim(stages, step, 4)
            for i in gl.static_range(4):
                at = blocks.rows_at(start, count, row, left + i * BLOCK)
                blocks.load(by_row, at, landed, ring.right_block(stages, step, i))
            for half in gl.static_range(2):
                present = (slot >= 0) & (top + half * BLOCK < FORM.height)
                blocks.gather(tokens + half * BLOCK, present, ring.left_block(stages, step, half))
            ring.report_gathers(landed)
            step += 1


@gluon.jit
def _multiply(
    out: Descriptor,
    table: tl.tensor,
    stages: Ring,
    staging: Shared,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    step = 0
    for turn in range(_turns(table, FORM)):
        expert, _, count, top, left = _tile(table, turn, FORM)
        steps = (count + BLOCK - 1) // BLOCK
        parts = blocks.fragments(ring.multiply(stages, step, steps, HALF, True, True, True))
        for i in gl.static_range(4):
            at = blocks.weights_at(expert, top + HALF * BLOCK, left + i * BLOCK, FORM.transposed)
            blocks.store(out, at, parts[i], staging, i, FORM.transposed)
        step += steps
    tma.store_wait(0)
