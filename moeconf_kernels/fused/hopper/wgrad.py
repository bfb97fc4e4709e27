"""For each expert, `by_token[its tokens].T @ by_row[its rows]`."""

from typing import NamedTuple

import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.hopper import blocks, ring
from moeconf_kernels.fused.hopper.blocks import BLOCK, Descriptor, Shared
from moeconf_kernels.fused.hopper.compat import gl, gluon, tma
from moeconf_kernels.fused.hopper.descriptors import weights_at
from moeconf_kernels.fused.hopper.ring import (
    LOADER_REGISTERS,
    LOADER_WARPS,
    MULTIPLIER_REGISTERS,
    Ring,
)
from moeconf_kernels.fused.schedule import Tile
from moeconf_kernels.fused.tiling import place_of
from moeconf_kernels.fused.tma import rows_at


class Form(NamedTuple):
    """What is fixed when the kernel is compiled."""

    experts: int
    height: int
    down: int
    """Tiles down one expert's gradient."""
    across: int
    top_k: int
    transposed: bool
    accumulate: bool
    """TMA adds each element to `out` once, so the result still repeats bit for bit."""


@gluon.jit
def wgrad(
    by_token: tl.tensor,
    by_row: Descriptor,
    out: Descriptor,
    places: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    FORM: gl.constexpr,
) -> None:
    """Without `slot_of_row` nothing is gathered, and `by_token` is a descriptor."""
    GATHER: gl.constexpr = slot_of_row is not None
    stages = ring.allocate(by_row.dtype, GATHER)
    upper, lower = ring.allocate_staging(out.dtype), ring.allocate_staging(out.dtype)
    gl.warp_specialize(
        [
            (_multiply, (out, places, table, stages, upper, FORM, GATHER, gl.constexpr(0))),
            (_multiply, (out, places, table, stages, lower, FORM, GATHER, gl.constexpr(1))),
            (_load, (by_token, by_row, slot_of_row, table, stages, FORM)),
        ],
        [4, LOADER_WARPS if GATHER else 1],
        [MULTIPLIER_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _turns(FORM: gl.constexpr) -> tl.tensor:
    return schedule.my_turns(FORM.experts * FORM.down * FORM.across)


@gluon.jit
def _tile(table: tl.tensor, turn: tl.tensor, FORM: gl.constexpr) -> Tile:
    return schedule.wgrad_tile(table, turn, _turns(FORM), FORM.down, FORM.across)


@gluon.jit
def _load(
    by_token: tl.tensor,
    by_row: Descriptor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    stages: Ring,
    FORM: gl.constexpr,
) -> None:
    if slot_of_row is None:
        _load_in_order(by_token, by_row, table, stages, FORM)
    else:
        _gather(by_token, by_row, slot_of_row, table, stages, FORM)


@gluon.jit
def _load_in_order(
    by_token: Descriptor, by_row: Descriptor, table: tl.tensor, stages: Ring, FORM: gl.constexpr
) -> None:
    step = 0
    for turn in range(_turns(FORM)):
        tile = _tile(table, turn, FORM)
        for row in range(0, tile.count, BLOCK):
            landed = ring.claim(stages, step, 6)
            at = rows_at(tile.start, tile.count, 4 * tile.across, row, 0)
            blocks.load(by_row, at, landed, ring.right_stage(stages, step, 4))
            at = rows_at(tile.start, tile.count, 2 * tile.down, row, 0)
            blocks.load(by_token, at, landed, ring.left_stage(stages, step))
            step += 1


@gluon.jit
def _gather(
    by_token: tl.tensor,
    by_row: Descriptor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    stages: Ring,
    FORM: gl.constexpr,
) -> None:
    step, upcoming = 0, _tile(table, 0, FORM)
    next_slot = _slots(slot_of_row, upcoming.start, upcoming.count)
    for turn in range(_turns(FORM)):
        tile, upcoming = upcoming, _tile(table, turn + 1, FORM)
        top = tile.down * 2 * BLOCK
        column = blocks.gather_columns(2 * BLOCK)
        for row in range(0, tile.count, BLOCK):
            slot = next_slot[:, None]
            # A step early, to hide the latency. Only empty tiles follow an empty one.
            later = tile.count - row - BLOCK
            next_slot = _slots(
                slot_of_row,
                gl.where(later > 0, tile.start + row + BLOCK, upcoming.start),
                gl.where(later > 0, later, upcoming.count),
            )
            token = (slot.to(gl.uint32) // FORM.top_k).to(gl.int64)
            tokens, present = by_token + top + token * FORM.height + column, slot >= 0
            if FORM.height % (2 * BLOCK) != 0:
                present = present & (column < FORM.height - top)
            landed = ring.claim(stages, step, 4)
            at = rows_at(tile.start, tile.count, 4 * tile.across, row, 0)
            blocks.load(by_row, at, landed, ring.right_stage(stages, step, 4))
            blocks.gather(tokens, present, ring.left_stage(stages, step))
            ring.report_gathers(landed)
            step += 1


@gluon.jit
def _slots(slot_of_row: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    row = blocks.gather_rows(BLOCK)
    return gl.load(slot_of_row + start + row, row < count, other=-1)


@gluon.jit
def _multiply(
    out: Descriptor,
    places: tl.tensor,
    table: tl.tensor,
    stages: Ring,
    staging: Shared,
    FORM: gl.constexpr,
    GATHER: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    step, upcoming = 0, _tile(table, 0, FORM)
    # Not `upcoming` again: Triton would take `tile = upcoming` below for no change, and drop it.
    tile, results = _tile(table, _turns(FORM), FORM), _held(blocks.zeros(), out.dtype)
    place = place_of(tile.expert, places).to(gl.int32)
    for turn in range(_turns(FORM) + 1):  # the last only writes
        steps, total = (upcoming.count + BLOCK - 1) // BLOCK, blocks.zeros()
        due = tile.count > 0 if FORM.accumulate else turn > 0
        for leg in range(5):
            total = ring.multiply(stages, total, step, steps, leg, 5, HALF, True, True, GATHER)
            for index in gl.static_range(4):
                if leg == index and due:
                    _write_held(out, staging, tile, place, results[index], index, FORM, HALF)
            if places is not None and leg == 3:
                place = place_of(upcoming.expert, places).to(gl.int32)
            if leg == 4:
                tile, upcoming = upcoming, _tile(table, turn + 1, FORM)
        if places is None:
            place = tile.expert
        total = ring.finish(stages, total, step, steps)
        results = _held(total, out.dtype)
        if out.dtype == gl.float32 and (steps > 0 if FORM.accumulate else turn < _turns(FORM)):
            at_once = _strips(blocks.halves(total)[0])
            for index in gl.static_range(4):
                _write(out, staging, tile, place, at_once[index], index, FORM, HALF)
        step += steps
    tma.store_wait(0)


@gluon.jit
def _held(total: tl.tensor, dtype: gl.constexpr) -> tuple[tl.tensor, ...]:
    """What leaves during the next tile. In float32 the registers hold only the right half."""
    if dtype == gl.float32:
        return _strips(blocks.halves(total)[1])
    else:
        return blocks.pack(total, dtype)


@gluon.jit
def _strips(half: tl.tensor) -> tuple[tl.tensor, ...]:
    left, right = blocks.halves(half)
    return blocks.halves(left) + blocks.halves(right)


@gluon.jit
def _write_held(
    out: Descriptor,
    staging: Shared,
    tile: Tile,
    place: tl.tensor,
    held: tl.tensor,
    INDEX: gl.constexpr,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    if out.dtype == gl.float32:
        _write(out, staging, tile, place, held, 4 + INDEX, FORM, HALF)
    else:
        _write(out, staging, tile, place, blocks.unpack(held, out.dtype), INDEX, FORM, HALF)


@gluon.jit
def _write(
    out: Descriptor,
    staging: Shared,
    tile: Tile,
    place: tl.tensor,
    values: tl.tensor,
    INDEX: gl.constexpr,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """The tile's INDEXth piece from the left."""
    column = 4 * tile.across * BLOCK + INDEX * values.shape[1]
    at = weights_at(place, 2 * tile.down + HALF, column, FORM.transposed)
    blocks.store(out, at, values, staging, INDEX, FORM.transposed, FORM.accumulate)
