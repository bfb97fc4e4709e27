"""The multiplying warps of `gemm`, where it writes its output or the activation of that."""

import triton.language as tl

from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.hopper import blocks, ring
from moeconf_kernels.fused.hopper.blocks import ACCUMULATOR, BLOCK, Shared
from moeconf_kernels.fused.hopper.compat import gl, gluon
from moeconf_kernels.fused.hopper.gemm_tiles import (
    Tensors,
    block_at,
    count_turns,
    find_tile,
    multiply,
    place_of_block,
)
from moeconf_kernels.fused.hopper.ring import Ring
from moeconf_kernels.fused.schedule import Tile


@gluon.jit
def write_outputs(
    t: Tensors, stages: Ring, staging: Shared, FORM: gl.constexpr, HALF: gl.constexpr
) -> None:
    STEPS: gl.constexpr = FORM.steps
    ACTIVATED: gl.constexpr = 0 if FORM.activation is None else 2 if FORM.gated else 4
    WRITES: gl.constexpr = ACTIVATED + (0 if t.out is None else 4)
    turns = count_turns(t, FORM)
    tile = find_tile(t, turns, turns, FORM)  # it has no rows
    results = blocks.pack(blocks.zeros(), staging.dtype)
    for turn in range(turns + 1):  # the last only writes
        step, steps, total = turn * STEPS, gl.where(turn < turns, STEPS, 0), blocks.zeros()
        scale = gl.zeros([BLOCK], gl.float32, gl.SliceLayout(1, ACCUMULATOR))
        for leg in range(WRITES + 1):
            total = multiply(stages, total, step, steps, leg, WRITES + 1, FORM, HALF)
            for index in gl.static_range(WRITES):
                if leg == index:
                    _write(t, staging, tile, results, index, WRITES, FORM, HALF)
            if t.weights is None:
                if leg == WRITES:
                    tile = find_tile(t, turn, turns, FORM)
            elif leg == WRITES - 1:  # a leg earlier, so that its MMAs hide the load
                tile = find_tile(t, turn, turns, FORM)
                row = HALF * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, ACCUMULATOR))
                scale = gl.load(t.weights + tile.start + row, row < tile.count).to(gl.float32)
        total = _biased(t, tile, ring.finish(stages, total, step, steps), FORM)
        if t.weights is not None:
            total *= scale[:, None]
        results = blocks.pack(total, staging.dtype)


@gluon.jit
def _biased(t: Tensors, tile: Tile, total: tl.tensor, FORM: gl.constexpr) -> tl.tensor:
    if t.bias is not None:
        WIDTH: gl.constexpr = FORM.columns // 2 if FORM.paired else FORM.columns
        lane = gl.arange(0, 4 * BLOCK, gl.SliceLayout(0, ACCUMULATOR))
        part, start = place_of_block(tile.across, lane // BLOCK, FORM)
        column = start + lane % BLOCK
        bias = t.bias + tile.expert.to(gl.int64) * FORM.columns + part * WIDTH
        total += gl.load(bias + column, column < WIDTH, other=0.0).to(gl.float32)[None, :]
    return total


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
    """One block of a tile's output. For each pair in turn: its two blocks, then its activation."""
    ACTIVATION: gl.constexpr = parse(FORM.activation)
    PAIR: gl.constexpr = INDEX // (WRITES // 2)
    WITHIN: gl.constexpr = INDEX % (WRITES // 2)
    KEPT: gl.constexpr = 0 if t.out is None else 2
    if WITHIN >= KEPT and FORM.gated:
        gate = blocks.unpack(results[2 * PAIR], staging.dtype).to(gl.float32)
        linear = blocks.unpack(results[2 * PAIR + 1], staging.dtype).to(gl.float32)
        if not FORM.paired:
            gate, linear = gl.join(gate, linear).permute(0, 2, 1).reshape(BLOCK, BLOCK, 2).split()
        at = block_at(tile, HALF, 0, (2 * tile.across + PAIR) * BLOCK)
        blocks.store(t.activated, at, activate(gate, linear, ACTIVATION)[0], staging, INDEX)
    else:
        block = blocks.unpack(results[2 * PAIR + WITHIN % 2], staging.dtype)
        part, column = place_of_block(tile.across, 2 * PAIR + WITHIN % 2, FORM)
        at = block_at(tile, HALF, part, column)
        if WITHIN < KEPT:
            blocks.store(t.out, at, block, staging, INDEX)
        else:
            block = block.to(gl.float32)
            blocks.store(t.activated, at, activate(block, block, ACTIVATION)[0], staging, INDEX)
