"""Rows times their expert's weight, with the activation or its gradient as the epilogue."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.hopper import blocks, ring, schedule
from moeconf_kernels.fused.hopper.blocks import BLOCK, FRAGMENT, Descriptor, Shared
from moeconf_kernels.fused.hopper.ring import Ring


class Form(NamedTuple):
    """What is fixed when the kernel is compiled."""

    columns: int
    depth: int
    top_k: int
    gather: bool
    transposed: bool
    """The weight's rows in memory run along the depth."""
    activation: str | None
    """An `Activation`'s key."""
    gated: bool
    backward: bool
    """The product is the activation's gradient, to be taken back through it."""
    paired: bool
    """A tile alternates between blocks of gate columns and of their linear columns."""


class Tensors(NamedTuple):
    """The kernel's arguments. Those that a form does not use are None."""

    source: Descriptor
    """A pointer, if it is gathered."""
    weight: Descriptor
    bias: tl.tensor
    product: Descriptor
    """Backward: the gradient of `hidden`."""
    activated: Descriptor
    """Backward: times the routing weight."""
    hidden: Descriptor
    weights: tl.tensor
    shares: tl.tensor
    slot_of_row: tl.tensor
    table: tl.tensor
    slots: tl.tensor


class Tile(NamedTuple):
    expert: tl.tensor
    start: tl.tensor
    count: tl.tensor
    across: tl.tensor
    """Its number among the column tiles."""


@gluon.jit(do_not_specialize=["slots"])
def row_product(
    source: Descriptor,
    weight: Descriptor,
    bias: tl.tensor,
    product: Descriptor,
    activated: Descriptor,
    hidden: Descriptor,
    weights: tl.tensor,
    shares: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    FORM: gl.constexpr,
) -> None:
    t = Tensors(
        source, weight, bias, product, activated, hidden, weights, shares, slot_of_row, table, slots
    )
    stages = ring.allocate(weight.dtype, FORM.gather)
    upper, lower = ring.allocate_staging(weight.dtype), ring.allocate_staging(weight.dtype)
    gl.warp_specialize(
        [
            (_multiply, (t, stages, upper, FORM, gl.constexpr(0))),
            (_multiply, (t, stages, lower, FORM, gl.constexpr(1))),
            (_load, (t, stages, FORM)),
        ],
        [4, ring.LOADER_WARPS if FORM.gather else 1],
        [ring.MULTIPLIER_REGISTERS, ring.LOADER_REGISTERS],
    )


@gluon.jit
def _turns(t: Tensors, FORM: gl.constexpr) -> tl.tensor:
    return schedule.my_turns(schedule.count_entries(t.table) * _column_tiles(FORM))


@gluon.constexpr_function
def _column_tiles(form: Form) -> int:
    return -(-form.columns // int(blocks.TILE_COLUMNS.value))


@gluon.jit
def _tile(t: Tensors, turn: tl.tensor, FORM: gl.constexpr) -> Tile:
    expert, start, count, across = schedule.find_tile(t.table, turn, _column_tiles(FORM))
    return Tile(expert, start, count, across)


@gluon.jit
def _column(tile: Tile, INDEX: gl.constexpr, FORM: gl.constexpr) -> tl.tensor:
    """Where a tile's block starts in the product. The copy engine skips what lies past its end."""
    if FORM.paired:
        return _in_half((2 * tile.across + INDEX // 2) * BLOCK, INDEX % 2, FORM.columns // 2)
    else:
        return (4 * tile.across + INDEX) * BLOCK


@gluon.jit
def _in_half(column: tl.tensor, HALF: gl.constexpr, WIDTH: gl.constexpr) -> tl.tensor:
    """A column of the gate half (0) or the linear half (1); past the end of both if past WIDTH."""
    return gl.where(column < WIDTH, column + HALF * WIDTH, 2 * WIDTH)


@gluon.jit
def _at(tile: Tile, HALF: gl.constexpr, column: tl.tensor) -> blocks.Coordinates:
    return blocks.rows_at(tile.start, tile.count, HALF * BLOCK, column)


@gluon.jit
def _load(t: Tensors, stages: Ring, FORM: gl.constexpr) -> None:
    step = 0
    for turn in range(_turns(t, FORM)):
        tile = _tile(t, turn, FORM)
        if FORM.gather:
            upper, upper_present = _token_rows(t, tile, 0, FORM)
            lower, lower_present = _token_rows(t, tile, 1, FORM)
        for depth in range(0, FORM.depth, BLOCK):
            landed = ring.claim(stages, step, 4 if FORM.gather else 6)
            for i in gl.static_range(4):
                at = blocks.weights_at(tile.expert, _column(tile, i, FORM), depth, FORM.transposed)
                blocks.load(t.weight, at, landed, ring.right_block(stages, step, i))
            if FORM.gather:
                blocks.gather(upper + depth, upper_present, ring.left_block(stages, step, 0))
                blocks.gather(lower + depth, lower_present, ring.left_block(stages, step, 1))
                ring.report_gathers(landed)
            else:
                for half in gl.static_range(2):
                    at = _at(tile, half, depth)
                    blocks.load(t.source, at, landed, ring.left_block(stages, step, half))
            step += 1
        if FORM.backward:
            _load_hidden(t, stages, step, tile, FORM)
            step += 4


@gluon.jit
def _token_rows(
    t: Tensors, tile: Tile, HALF: gl.constexpr, FORM: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    lane = HALF * BLOCK + blocks.gather_lanes()
    token = gl.load(t.slot_of_row + tile.start + lane, lane < tile.count, other=0) // FORM.top_k
    return t.source + token.to(gl.int64) * FORM.depth, lane < tile.count


@gluon.jit
def _load_hidden(
    t: Tensors, stages: Ring, first: tl.tensor, tile: Tile, FORM: gl.constexpr
) -> None:
    """The first product's output follows the operands through the ring, one stage a block."""
    PARTS: gl.constexpr = 2 if FORM.gated else 1
    for i in range(4):
        landed = ring.claim(stages, first + i, 2 * PARTS)
        for half in gl.static_range(2):
            for part in gl.static_range(PARTS):
                at = _at(tile, half, _in_half((4 * tile.across + i) * BLOCK, part, FORM.columns))
                blocks.load(
                    t.hidden, at, landed, ring.right_block(stages, first + i, 2 * half + part)
                )
        ring.report_gathers(landed)


@gluon.jit
def _multiply(
    t: Tensors, stages: Ring, staging: Shared, FORM: gl.constexpr, HALF: gl.constexpr
) -> None:
    PRODUCTS: gl.constexpr = FORM.depth // BLOCK
    STEPS: gl.constexpr = PRODUCTS + (4 if FORM.backward else 0)
    for turn in range(_turns(t, FORM)):
        tile = _tile(t, turn, FORM)
        step = turn * STEPS
        if tile.count <= HALF * BLOCK:
            ring.pass_over(stages, step, STEPS)
        else:
            if FORM.backward:
                lane = HALF * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, FRAGMENT))
                slot = gl.load(t.slot_of_row + tile.start + lane, lane < tile.count, other=-1)
            total = ring.multiply(stages, step, PRODUCTS, HALF, False, FORM.transposed, FORM.gather)
            if FORM.backward:
                _differentiate(t, stages, step + PRODUCTS, staging, tile, total, slot, FORM, HALF)
            else:
                _write(t, staging, tile, total, FORM, HALF)
    tma.store_wait(0)


@gluon.jit
def _write(
    t: Tensors,
    staging: Shared,
    tile: Tile,
    total: tl.tensor,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """Store the product, its activation, or both, two blocks of the product at a time."""
    ACTIVATION: gl.constexpr = parse(FORM.activation)
    KEPT: gl.constexpr = 0 if t.product is None else 2
    ACTIVATED: gl.constexpr = 0 if FORM.activation is None else 1 if FORM.gated else 2
    parts = blocks.fragments(total)
    for pair in gl.static_range(2):
        first_column, second_column = (
            _column(tile, 2 * pair, FORM),
            _column(tile, 2 * pair + 1, FORM),
        )
        first = _biased(t, tile, parts[2 * pair], first_column, FORM)
        second = _biased(t, tile, parts[2 * pair + 1], second_column, FORM)
        if KEPT:
            blocks.store(t.product, _at(tile, HALF, first_column), first, staging, pair * ACTIVATED)
            at = _at(tile, HALF, second_column)
            blocks.store(t.product, at, second, staging, pair * ACTIVATED + 1)
        if ACTIVATED == 2:
            value = activate(first, first, ACTIVATION)[0]
            blocks.store(t.activated, _at(tile, HALF, first_column), value, staging, 0)
            value = activate(second, second, ACTIVATION)[0]
            blocks.store(t.activated, _at(tile, HALF, second_column), value, staging, 1)
        elif ACTIVATED == 1:
            if not FORM.paired:
                both = gl.join(first, second).permute(0, 2, 1)
                gate, linear = both.reshape(BLOCK, BLOCK, 2).split()
                value = activate(gate, linear, ACTIVATION)[0]
            else:
                value = activate(first, second, ACTIVATION)[0]
            at = _at(tile, HALF, (2 * tile.across + pair) * BLOCK)
            blocks.store(t.activated, at, value, staging, pair)


@gluon.jit
def _biased(
    t: Tensors, tile: Tile, part: tl.tensor, start: tl.tensor, FORM: gl.constexpr
) -> tl.tensor:
    if t.bias is not None:
        column = start + gl.arange(0, BLOCK, gl.SliceLayout(0, FRAGMENT))
        bias = t.bias + tile.expert.to(gl.int64) * FORM.columns
        part += gl.load(bias + column, column < FORM.columns, other=0.0).to(gl.float32)[None, :]
    return part


@gluon.jit
def _differentiate(
    t: Tensors,
    stages: Ring,
    first: tl.tensor,
    staging: Shared,
    tile: Tile,
    total: tl.tensor,
    slot: tl.tensor,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    GATED: gl.constexpr = FORM.gated
    STORES: gl.constexpr = 3 if GATED else 2
    weight = gl.load(t.weights + slot, slot >= 0, other=0.0).to(gl.float32)[:, None]
    share = gl.zeros([BLOCK], gl.float32, gl.SliceLayout(1, FRAGMENT))
    parts = blocks.fragments(total)
    for i in gl.static_range(4):
        ring.receive(stages, first + i)
        gate = ring.right_block(stages, first + i, 2 * HALF).load(FRAGMENT)
        linear = ring.right_block(stages, first + i, 2 * HALF + 1).load(FRAGMENT) if GATED else gate
        fence_async_shared()  # the copy engine writes here next
        ring.release(stages, first + i)

        value, along_gate, along_linear = activate(
            gate.to(gl.float32), linear.to(gl.float32), parse(FORM.activation)
        )
        share += gl.sum(parts[i] * value, axis=1)
        grad = parts[i] * weight
        column = (4 * tile.across + i) * BLOCK
        blocks.store(t.activated, _at(tile, HALF, column), value * weight, staging, STORES * i)
        at = _at(tile, HALF, _in_half(column, 0, FORM.columns))
        blocks.store(t.product, at, grad * along_gate, staging, STORES * i + 1)
        if GATED:
            at = _at(tile, HALF, _in_half(column, 1, FORM.columns))
            blocks.store(t.product, at, grad * along_linear, staging, STORES * i + 2)
    gl.store(t.shares + tile.across.to(gl.int64) * t.slots + slot, share, slot >= 0)
