"""The multiplying warps of `gemm`, where it goes back through the activation."""

import triton.language as tl

from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.hopper import blocks, ring
from moeconf_kernels.fused.hopper.blocks import BLOCK, FRAGMENT, Shared
from moeconf_kernels.fused.hopper.compat import fence_async_shared, gl, gluon
from moeconf_kernels.fused.hopper.gemm_tiles import (
    Tensors,
    block_at,
    count_turns,
    find_tile,
    multiply,
)
from moeconf_kernels.fused.hopper.ring import Ring
from moeconf_kernels.fused.schedule import Tile


@gluon.jit
def write_gradients(
    t: Tensors, stages: Ring, staging: Shared, FORM: gl.constexpr, HALF: gl.constexpr
) -> None:
    STEPS: gl.constexpr = FORM.steps
    turns = count_turns(t, FORM)
    row = HALF * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, FRAGMENT))
    for turn in range(turns):
        # Each load needs the one before. The MMAs between them hide their latency.
        step = turn * (STEPS + 4)
        total = multiply(stages, blocks.zeros(), step, STEPS, 0, 3, FORM, HALF)
        tile = find_tile(t, turn, turns, FORM)
        if FORM.gather:
            slot = gl.load(t.slot_of_row + tile.start + row, row < tile.count, other=-1)
        else:
            slot = gl.where(row < tile.count, tile.start + row, -1)
        total = multiply(stages, total, step, STEPS, 1, 3, FORM, HALF)
        weight = gl.load(t.weights + slot, slot >= 0, other=0.0)
        total = multiply(stages, total, step, STEPS, 2, 3, FORM, HALF)
        total = ring.finish(stages, total, step, STEPS)
        share = _differentiate(t, stages, step + STEPS, staging, tile, total, weight, FORM, HALF)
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
        fence_async_shared()  # TMA writes here next
        ring.release(stages, step)

        value, along_gate, along_linear = activate(
            gate.to(gl.float32), linear.to(gl.float32), parse(FORM.activation)
        )
        share += gl.sum(grad * value, axis=1)
        grad *= weight
        at = block_at(tile, HALF, 0, column)
        blocks.store(t.activated, at, value * weight, staging, turn)
        blocks.store(t.out, at, grad * along_gate, staging, turn + 1)
        if FORM.gated:
            at = block_at(tile, HALF, 1, column)
            blocks.store(t.out, at, grad * along_linear, staging, turn + 2)
        grad, second, third = second, third, fourth
    return share
