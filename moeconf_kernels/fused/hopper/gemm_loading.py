"""The loading warps of `gemm`."""

import triton.language as tl

from moeconf_kernels.fused.hopper import blocks, ring
from moeconf_kernels.fused.hopper.blocks import BLOCK, ONE_EACH
from moeconf_kernels.fused.hopper.compat import gl, gluon
from moeconf_kernels.fused.hopper.descriptors import weights_at
from moeconf_kernels.fused.hopper.gemm_tiles import (
    Tensors,
    block_at,
    count_turns,
    find_tile,
    first_block,
)
from moeconf_kernels.fused.hopper.ring import Ring
from moeconf_kernels.fused.schedule import Tile
from moeconf_kernels.fused.tiling import place_of


@gluon.jit
def load(t: Tensors, stages: Ring, FORM: gl.constexpr) -> None:
    step, turns = 0, count_turns(t, FORM)
    for turn in range(turns):
        tile = find_tile(t, turn, turns, FORM)
        place = place_of(tile.expert, t.places)
        if FORM.gather:
            tokens, present = _token_rows(t, tile, FORM)
        block = first_block(tile.across, FORM)
        for depth in range(0, FORM.depth, BLOCK):
            landed = ring.claim(stages, step, 4 if FORM.gather else 6)
            at = weights_at(place, block, depth, FORM.transposed)
            blocks.load(t.weight, at, landed, ring.right_stage(stages, step, 4))
            left = ring.left_stage(stages, step)
            if FORM.gather:
                blocks.gather(tokens + depth, present, left)
                ring.report_gathers(landed)
            else:
                blocks.load(t.source, block_at(tile, 0, 0, depth), landed, left)
            step += 1
        step = load_the_rest(t, stages, step, tile, FORM)


@gluon.jit
def load_the_rest(
    t: Tensors, stages: Ring, step: tl.tensor, tile: Tile, FORM: gl.constexpr
) -> tl.tensor:
    """A tile's steps after those of the weight, and the count after them."""
    block = first_block(tile.across, FORM)
    if FORM.rank > 0:
        step = _load_low_rank(t, stages, step, tile, block, FORM)
    if FORM.backward:
        # The pre-activation follows through the ring, one stage for each block.
        for i in range(4):
            landed = ring.claim(stages, step, 4 if FORM.gated else 2)
            at = block_at(tile, 0, 0, (block + i) * BLOCK)
            blocks.load(
                t.preact, at, landed, ring.right_stage(stages, step, 4 if FORM.gated else 2)
            )
            if FORM.gather:
                ring.report_gathers(landed)
            step += 1
    return step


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
        blocks.load(t.factor, at, landed, ring.right_stage(stages, step, 4))
        left = ring.left_stage(stages, step)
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
