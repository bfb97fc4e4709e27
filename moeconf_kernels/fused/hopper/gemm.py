"""Rows times their expert's weight: the kernel, and its loading warps."""

import triton.language as tl

from moeconf_kernels.fused.hopper import blocks, ring
from moeconf_kernels.fused.hopper.blocks import BLOCK, ONE_EACH, Descriptor, Shared
from moeconf_kernels.fused.hopper.compat import gl, gluon, tma
from moeconf_kernels.fused.hopper.descriptors import weights_at
from moeconf_kernels.fused.hopper.gemm_backward import write_gradients
from moeconf_kernels.fused.hopper.gemm_forward import write_outputs
from moeconf_kernels.fused.hopper.gemm_tiles import Tensors, block_at, count_turns, find_tile
from moeconf_kernels.fused.hopper.ring import (
    LOADER_REGISTERS,
    LOADER_WARPS,
    MULTIPLIER_REGISTERS,
    Ring,
)
from moeconf_kernels.fused.schedule import Tile
from moeconf_kernels.fused.tiling import place_of


@gluon.jit
def gemm(
    source: Descriptor,
    weight: Descriptor,
    places: tl.tensor,
    bias: tl.tensor,
    out: Descriptor,
    activated: Descriptor,
    preact: Descriptor,
    weights: tl.tensor,
    shares: tl.tensor,
    projected: Descriptor,
    factor: Descriptor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    FORM: gl.constexpr,
) -> None:
    t = Tensors(
        source,
        weight,
        places,
        bias,
        out,
        activated,
        preact,
        weights,
        shares,
        projected,
        factor,
        slot_of_row,
        table,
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
def _multiply(
    t: Tensors, stages: Ring, staging: Shared, FORM: gl.constexpr, HALF: gl.constexpr
) -> None:
    if FORM.backward:
        write_gradients(t, stages, staging, FORM, HALF)
    else:
        write_outputs(t, stages, staging, FORM, HALF)
    tma.store_wait(0)


@gluon.jit
def _load(t: Tensors, stages: Ring, FORM: gl.constexpr) -> None:
    step, turns = 0, count_turns(t, FORM)
    for turn in range(turns):
        tile = find_tile(t, turn, turns, FORM)
        place = place_of(tile.expert, t.places)
        if FORM.gather:
            tokens, present = _token_rows(t, tile, FORM)
        block = tile.across * (2 if FORM.paired else 4)
        for depth in range(0, FORM.depth, BLOCK):
            landed = ring.claim(stages, step, 4 if FORM.gather else 6)
            at = weights_at(place, block, depth, FORM.transposed)
            blocks.load(t.weight, at, landed, ring.stage_of(stages.right, step, 4))
            left = ring.stage_of(stages.left, step, 2)
            if FORM.gather:
                blocks.gather(tokens + depth, present, left)
                ring.report_gathers(landed)
            else:
                blocks.load(t.source, block_at(tile, 0, 0, depth), landed, left)
            step += 1
        if FORM.rank > 0:
            step = _load_low_rank(t, stages, step, tile, block, FORM)
        if FORM.backward:
            # The pre-activation follows through the ring, one stage for each block.
            for i in range(4):
                landed = ring.claim(stages, step, 4 if FORM.gated else 2)
                at = block_at(tile, 0, 0, (block + i) * BLOCK)
                target = ring.stage_of(stages.right, step, 4 if FORM.gated else 2)
                blocks.load(t.preact, at, landed, target)
                if FORM.gather:
                    ring.report_gathers(landed)
                step += 1


@gluon.jit
def _load_low_rank(
    t: Tensors, stages: Ring, step: tl.tensor, tile: Tile, block: tl.tensor, FORM: gl.constexpr
) -> tl.tensor:
    """An adapter's steps, and the count after them. TMA reads zeros past the rank, so the
    multiplying warps take them as any others."""
    place = 0 * tile.expert if FORM.shared_factor else tile.expert
    for rank in range(0, FORM.rank, BLOCK):
        landed = ring.claim(stages, step, 6)
        at = weights_at(place, block, rank, FORM.transposed)
        blocks.load(t.factor, at, landed, ring.stage_of(stages.right, step, 4))
        left = ring.stage_of(stages.left, step, 2)
        blocks.load(t.projected, block_at(tile, 0, 0, rank), landed, left)
        if FORM.gather:
            ring.report_gathers(landed)
        step += 1
    return step


@gluon.jit
def _token_rows(t: Tensors, tile: Tile, FORM: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    row = gl.arange(0, 2 * BLOCK, ONE_EACH)
    token = gl.load(t.slot_of_row + tile.start + row, row < tile.count, other=0) // FORM.top_k
    row = blocks.gather_rows(2 * BLOCK)
    token = gl.convert_layout(token, row.type.layout).to(gl.int64)[:, None]
    tokens = t.source + token * FORM.depth + blocks.gather_columns(BLOCK)
    return blocks.sealed(tokens), (row < tile.count)[:, None]
