"""Rows times their expert's weight, with the activation or its gradient as the epilogue."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.hopper import blocks, ring
from moeconf_kernels.fused.hopper.blocks import (
    ACCUMULATOR,
    BLOCK,
    FRAGMENT,
    ONE_EACH,
    Descriptor,
    Shared,
)
from moeconf_kernels.fused.hopper.descriptors import Coordinates, rows_at, weights_at
from moeconf_kernels.fused.hopper.ring import (
    LOADER_REGISTERS,
    LOADER_WARPS,
    MULTIPLIER_REGISTERS,
    Ring,
)
from moeconf_kernels.fused.schedule import Tile


class Form(NamedTuple):
    """What is fixed when the kernel is compiled."""

    experts: int
    columns: int
    across: int
    """Column tiles."""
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


@gluon.jit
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
    FORM: gl.constexpr,
) -> None:
    t = Tensors(
        source, weight, bias, product, activated, hidden, weights, shares, slot_of_row, table
    )
    stages = ring.allocate(weight.dtype, FORM.gather)
    upper, lower = ring.allocate_staging(weight.dtype), ring.allocate_staging(weight.dtype)
    gl.warp_specialize(
        [
            (_multiply, (t, stages, upper, FORM, gl.constexpr(0))),
            (_multiply, (t, stages, lower, FORM, gl.constexpr(1))),
            (_load, (t, stages, FORM)),
        ],
        [4, LOADER_WARPS if FORM.gather else 1],
        [MULTIPLIER_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _turns(t: Tensors, FORM: gl.constexpr) -> tl.tensor:
    return schedule.my_turns(schedule.count_row_tiles(t.table) * FORM.across)


@gluon.jit
def _tile(t: Tensors, turn: tl.tensor, turns: tl.tensor, FORM: gl.constexpr) -> Tile:
    return schedule.row_tile(t.table, turn, turns, FORM.experts, FORM.across)


@gluon.jit
def _product(
    stages: Ring,
    total: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    leg: tl.tensor,
    LEGS: gl.constexpr,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> tl.tensor:
    return ring.multiply(
        stages, total, first, steps, leg, LEGS, HALF, False, FORM.transposed, FORM.gather
    )


@gluon.jit
def _load(t: Tensors, stages: Ring, FORM: gl.constexpr) -> None:
    step, turns = 0, _turns(t, FORM)
    for turn in range(turns):
        tile = _tile(t, turn, turns, FORM)
        if FORM.gather:
            tokens, present = _token_rows(t, tile, FORM)
        block = tile.across * (2 if FORM.paired else 4)
        for depth in range(0, FORM.depth, BLOCK):
            landed = ring.claim(stages, step, 4 if FORM.gather else 6)
            at = weights_at(tile.expert, block, depth, FORM.transposed)
            blocks.load(t.weight, at, landed, ring.right_block(stages, step, 0))
            left = ring.left_block(stages, step, 0)
            if FORM.gather:
                blocks.gather(tokens + depth, present, left)
                ring.report_gathers(landed)
            else:
                blocks.load(t.source, _at(tile, 0, 0, depth), landed, left)
            step += 1
        if FORM.backward:
            # The first product's output follows through the ring, one stage for each block.
            for i in range(4):
                landed = ring.claim(stages, step, 4 if FORM.gated else 2)
                at = _at(tile, 0, 0, (block + i) * BLOCK)
                blocks.load(t.hidden, at, landed, ring.right_block(stages, step, 0))
                ring.report_gathers(landed)
                step += 1


@gluon.jit
def _token_rows(t: Tensors, tile: Tile, FORM: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    row = gl.arange(0, 2 * BLOCK, ONE_EACH)
    token = gl.load(t.slot_of_row + tile.start + row, row < tile.count, other=0) // FORM.top_k
    row = blocks.gather_rows(2 * BLOCK)
    token = gl.convert_layout(token, row.type.layout).to(gl.int64)[:, None]
    tokens = t.source + token * FORM.depth + blocks.gather_columns(BLOCK)
    return blocks.sealed(tokens), (row < tile.count)[:, None]


@gluon.jit
def _at(tile: Tile, HALF: gl.constexpr, part: tl.tensor, column: tl.tensor) -> Coordinates:
    """Part 1 is the linear half of a gated product. Copies skip what lies past a part's end."""
    return rows_at(tile.start, tile.count, part, HALF * BLOCK, column)


@gluon.jit
def _multiply(
    t: Tensors, stages: Ring, staging: Shared, FORM: gl.constexpr, HALF: gl.constexpr
) -> None:
    if FORM.backward:
        _backward(t, stages, staging, FORM, HALF)
    else:
        _forward(t, stages, staging, FORM, HALF)
    tma.store_wait(0)


@gluon.jit
def _forward(
    t: Tensors, stages: Ring, staging: Shared, FORM: gl.constexpr, HALF: gl.constexpr
) -> None:
    STEPS: gl.constexpr = FORM.depth // BLOCK
    ACTIVATED: gl.constexpr = 0 if FORM.activation is None else 2 if FORM.gated else 4
    WRITES: gl.constexpr = ACTIVATED + (0 if t.product is None else 4)
    turns = _turns(t, FORM)
    tile = _tile(t, turns, turns, FORM)  # it has no rows
    results = blocks.pack(blocks.zeros(), t.weight.dtype)
    for turn in range(turns + 1):  # the last only writes
        step, steps, total = turn * STEPS, gl.where(turn < turns, STEPS, 0), blocks.zeros()
        for leg in range(WRITES + 1):
            total = _product(stages, total, step, steps, leg, WRITES + 1, FORM, HALF)
            for index in gl.static_range(WRITES):
                if leg == index:
                    _write(t, staging, tile, results, index, WRITES, FORM, HALF)
            if leg == WRITES:
                tile = _tile(t, turn, turns, FORM)
        total = ring.finish(stages, total, step, steps)
        results = blocks.pack(_biased(t, tile, total, FORM), t.weight.dtype)


@gluon.jit
def _biased(t: Tensors, tile: Tile, total: tl.tensor, FORM: gl.constexpr) -> tl.tensor:
    if t.bias is not None:
        WIDTH: gl.constexpr = FORM.columns // 2 if FORM.paired else FORM.columns
        lane = gl.arange(0, 4 * BLOCK, gl.SliceLayout(0, ACCUMULATOR))
        part, start = _place(tile, lane // BLOCK, FORM)
        column = start + lane % BLOCK
        bias = t.bias + tile.expert.to(gl.int64) * FORM.columns + part * WIDTH
        total += gl.load(bias + column, column < WIDTH, other=0.0).to(gl.float32)[None, :]
    return total


@gluon.jit
def _place(tile: Tile, block: tl.tensor, FORM: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The part of the product that holds one of the tile's four blocks, and its column there."""
    if FORM.paired:
        return block % 2, (2 * tile.across + block // 2) * BLOCK
    else:
        return 0, (4 * tile.across + block) * BLOCK


@gluon.jit
def _write(
    t: Tensors,
    staging: Shared,
    tile: Tile,
    results: tl.tuple,
    INDEX: gl.constexpr,
    WRITES: gl.constexpr,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """One block of a tile's output. For each pair in turn: its product, then its activation."""
    ACTIVATION: gl.constexpr = parse(FORM.activation)
    PAIR: gl.constexpr = INDEX // (WRITES // 2)
    WITHIN: gl.constexpr = INDEX % (WRITES // 2)
    KEPT: gl.constexpr = 0 if t.product is None else 2
    if WITHIN >= KEPT and FORM.gated:
        gate = blocks.unpack(results[2 * PAIR], t.weight.dtype).to(gl.float32)
        linear = blocks.unpack(results[2 * PAIR + 1], t.weight.dtype).to(gl.float32)
        if not FORM.paired:
            gate, linear = gl.join(gate, linear).permute(0, 2, 1).reshape(BLOCK, BLOCK, 2).split()
        at = _at(tile, HALF, 0, (2 * tile.across + PAIR) * BLOCK)
        blocks.store(t.activated, at, activate(gate, linear, ACTIVATION)[0], staging, INDEX)
    else:
        block = blocks.unpack(results[2 * PAIR + WITHIN % 2], t.weight.dtype)
        part, column = _place(tile, 2 * PAIR + WITHIN % 2, FORM)
        at = _at(tile, HALF, part, column)
        if WITHIN < KEPT:
            blocks.store(t.product, at, block, staging, INDEX)
        else:
            block = block.to(gl.float32)
            blocks.store(t.activated, at, activate(block, block, ACTIVATION)[0], staging, INDEX)


@gluon.jit
def _backward(
    t: Tensors, stages: Ring, staging: Shared, FORM: gl.constexpr, HALF: gl.constexpr
) -> None:
    PRODUCTS: gl.constexpr = FORM.depth // BLOCK
    turns = _turns(t, FORM)
    row = HALF * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, FRAGMENT))
    for turn in range(turns):
        # Each load needs the one before. The products between them hide their latency.
        step = turn * (PRODUCTS + 4)
        total = _product(stages, blocks.zeros(), step, PRODUCTS, 0, 3, FORM, HALF)
        tile = _tile(t, turn, turns, FORM)
        slot = gl.load(t.slot_of_row + tile.start + row, row < tile.count, other=-1)
        total = _product(stages, total, step, PRODUCTS, 1, 3, FORM, HALF)
        weight = gl.load(t.weights + slot, slot >= 0, other=0.0)
        total = _product(stages, total, step, PRODUCTS, 2, 3, FORM, HALF)
        total = ring.finish(stages, total, step, PRODUCTS)
        share = _differentiate(t, stages, step + PRODUCTS, staging, tile, total, weight, FORM, HALF)
        at = (tile.start + row).to(gl.int64) * FORM.across + tile.across
        gl.store(t.shares + at, share, row < tile.count)


@gluon.jit
def _differentiate(
    t: Tensors,
    stages: Ring,
    first_step: tl.tensor,
    staging: Shared,
    tile: Tile,
    total: tl.tensor,
    weight: tl.tensor,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> tl.tensor:
    """Store the gradient and the weighted activation. Returns a share of `weight`'s gradient."""
    STORES: gl.constexpr = 3 if FORM.gated else 2
    weight = weight.to(gl.float32)[:, None]
    share = gl.zeros([BLOCK], gl.float32, gl.SliceLayout(1, FRAGMENT))
    grad, second, third, fourth = blocks.fragments(total)
    # Unrolled, this loop would overflow the instruction cache.
    for i in range(4):
        step, turn, column = first_step + i, STORES * i, (4 * tile.across + i) * BLOCK
        ring.receive(stages, step)
        gate = ring.right_block(stages, step, HALF).load(FRAGMENT)
        linear = ring.right_block(stages, step, 2 + HALF).load(FRAGMENT) if FORM.gated else gate
        fence_async_shared()  # the copy engine writes here next
        ring.release(stages, step)

        value, along_gate, along_linear = activate(
            gate.to(gl.float32), linear.to(gl.float32), parse(FORM.activation)
        )
        share += gl.sum(grad * value, axis=1)
        grad *= weight
        at = _at(tile, HALF, 0, column)
        blocks.store(t.activated, at, value * weight, staging, turn)
        blocks.store(t.product, at, grad * along_gate, staging, turn + 1)
        if FORM.gated:
            at = _at(tile, HALF, 1, column)
            blocks.store(t.product, at, grad * along_linear, staging, turn + 2)
        grad, second, third = second, third, fourth
    return share
