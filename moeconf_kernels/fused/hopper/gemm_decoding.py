"""The loading warps of `gemm` for a packed weight, which they decode into the ring.

TMA brings each step's codes to an inbox, some steps ahead and across the ends of tiles. A stage
holds the weight as 256 lines of 64 values that are neighbours in memory, whichever way the sum
runs. Each thread decodes two lines. The multiplying warps see what they see of a plain weight.
"""

from typing import NamedTuple

import triton.language as tl

from moeconf_kernels.fused.decoding import decode, load_scales
from moeconf_kernels.fused.hopper import blocks, ring
from moeconf_kernels.fused.hopper.blocks import BLOCK, TILE_COLUMNS, Descriptor, Shared
from moeconf_kernels.fused.hopper.compat import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    reinterpret,
    sync_warps,
    tma_load,
)
from moeconf_kernels.fused.hopper.descriptors import weights_at
from moeconf_kernels.fused.hopper.gemm_loading import load_the_rest
from moeconf_kernels.fused.hopper.gemm_tiles import (
    Tensors,
    block_at,
    count_turns,
    find_tile,
    first_block,
    place_of_block,
)
from moeconf_kernels.fused.hopper.ring import Ring
from moeconf_kernels.fused.schedule import Tile

STAGES = gl.constexpr(3)
"""The inbox takes the place of the ring's fourth."""
LENT_REGISTERS = gl.constexpr(8)
"""By each multiplying thread. Without them, warps that gather and decode NF4 spill."""
_MOST_SLOTS = gl.constexpr(3)
_LINES = gl.constexpr(128)
"""One for each thread."""


class Inbox(NamedTuple):
    codes: Shared
    """A slot for each step under way."""
    landed: Shared


class Step(NamedTuple):
    """Which part of which weight a step needs."""

    expert: tl.tensor
    across: tl.tensor
    depth: tl.tensor
    due: tl.tensor
    """False past the program's last tile."""


@gluon.jit
def allocate_inbox(codes: Descriptor, FORM: gl.constexpr) -> Inbox:
    SLOTS: gl.constexpr = min(_MOST_SLOTS, FORM.depth // BLOCK)
    SHAPE: gl.constexpr = [SLOTS, TILE_COLUMNS, codes.block_shape[4]]
    landed = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(landed.index(slot), count=1)
    fence_async_shared()
    return Inbox(gl.allocate_shared_memory(codes.dtype, SHAPE, _in_lines(codes.layout)), landed)


@gluon.constexpr_function
def _in_lines(layout: gl.NVMMASharedLayout) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, layout.element_bitwidth, rank=2)


@gluon.jit
def load_and_decode(t: Tensors, stages: Ring, inbox: Inbox, FORM: gl.constexpr) -> None:
    SLOTS: gl.constexpr = inbox.codes.shape[0]
    # Where in a step the next scales are best loaded, by measurement: it is worth up to a fifth.
    SCALES_FIRST: gl.constexpr = FORM.coding.format == "nf4"
    step, decoded, turns = 0, 0, count_turns(t, FORM)
    tile = find_tile(t, 0, turns, FORM)
    for first in gl.static_range(SLOTS):
        _request(t, inbox, first, _step_at(tile, tile, first * BLOCK, FORM), FORM)
    scales = _load_scales(t, _step_at(tile, tile, 0, FORM), FORM)
    for turn in range(turns):
        following = find_tile(t, turn + 1, turns, FORM)
        if FORM.gather:
            tokens = _tokens(t, tile, FORM)
        for depth in range(0, FORM.depth, BLOCK):
            coming = _step_at(tile, following, depth + BLOCK, FORM)
            if SCALES_FIRST:
                next_scales = _load_scales(t, coming, FORM)
            slot = ring.place_in(inbox.landed, decoded)
            mbarrier.wait(inbox.landed.index(slot), ring.phase_of(inbox.landed, decoded))
            landed = ring.await_vacancy(stages, step)
            left = ring.left_stage(stages, step)
            if FORM.gather:
                first_token = t.source + depth + blocks.gather_columns(BLOCK)
                blocks.gather(blocks.rows_from(first_token, tokens, FORM.depth), tokens >= 0, left)
                ring.report_gathers(landed)
            else:
                blocks.load(t.source, block_at(tile, 0, 0, depth), landed, left)

            if not SCALES_FIRST:
                next_scales = _load_scales(t, coming, FORM)
            _decode(inbox.codes.index(slot), scales, ring.right_stage(stages, step, 4), FORM)
            fence_async_shared()
            sync_warps()  # one thread arrives for all four warps
            if FORM.gather:
                mbarrier.arrive(landed)
            else:  # the rows may have landed before they are expected, which a barrier allows
                mbarrier.expect(landed, 2 * blocks.BLOCK_BYTES)
            _request(t, inbox, slot, _step_at(tile, following, depth + SLOTS * BLOCK, FORM), FORM)
            step, decoded, scales = step + 1, decoded + 1, next_scales
        step = load_the_rest(t, stages, step, tile, FORM)
        tile = following


@gluon.jit
def _tokens(t: Tensors, tile: Tile, FORM: gl.constexpr) -> tl.tensor:
    """Those of the tile's rows, and -1 past its last."""
    row = blocks.gather_rows(2 * BLOCK)[:, None]
    slot = gl.load(t.slot_of_row + tile.start + row, row < tile.count, other=-FORM.top_k)
    return slot // FORM.top_k


@gluon.jit
def _step_at(tile: Tile, following: Tile, depth: tl.tensor, FORM: gl.constexpr) -> Step:
    """A depth past the end of `tile` lies in the one that follows."""
    within = depth < FORM.depth
    return Step(
        gl.where(within, tile.expert, following.expert),
        gl.where(within, tile.across, following.across),
        gl.where(within, depth, depth - FORM.depth),
        gl.where(within, tile.count, following.count) > 0,
    )


@gluon.jit
def _request(t: Tensors, inbox: Inbox, slot: tl.tensor, step: Step, FORM: gl.constexpr) -> None:
    LINE: gl.constexpr = t.weight.block_shape[4]
    depth = step.depth if FORM.transposed else step.depth // BLOCK * LINE
    at = weights_at(step.expert, first_block(step.across, FORM), depth, FORM.transposed)
    landed, codes = inbox.landed.index(slot), inbox.codes.index(slot)
    target = reinterpret(codes, codes.dtype, t.weight.block_shape, t.weight.layout)
    mbarrier.expect(landed, TILE_COLUMNS * BLOCK // FORM.coding.codes_per_byte, pred=step.due)
    tma_load(t.weight, at, landed, target, pred=step.due)


@gluon.constexpr_function
def _by_line(*sizes: int) -> gl.BlockedLayout:
    """Each thread holds a whole line."""
    ones = [1] * len(sizes)
    return gl.BlockedLayout([1, *sizes], [32, *ones], [4, *ones], [*range(len(sizes), -1, -1)])


@gluon.constexpr_function
def _blocks_in_a_line(block_columns: int) -> int:
    return max(1, BLOCK.value // block_columns)


@gluon.jit
def _load_scales(t: Tensors, step: Step, FORM: gl.constexpr) -> tuple[tl.tensor, ...]:
    """[lines, blocks] for each half of a stage."""
    GROUPS: gl.constexpr = _blocks_in_a_line(FORM.coding.block_columns)
    WIDTH: gl.constexpr = FORM.columns // 2 if FORM.paired else FORM.columns
    LAYOUT: gl.constexpr = _by_line(GROUPS)
    group = gl.arange(0, GROUPS, gl.SliceLayout(0, LAYOUT))[None, :]
    found: tl.tuple = ()
    for half in gl.static_range(2):
        line = (half * _LINES + gl.arange(0, _LINES, gl.SliceLayout(1, LAYOUT)))[:, None]
        part, start = place_of_block(step.across, line // BLOCK, FORM)
        if FORM.transposed:
            row, column = step.depth + line % BLOCK, part * WIDTH + start
        else:
            row, column = part * WIDTH + start + line % BLOCK, step.depth
        block = column // (GROUPS * FORM.coding.block_columns) * GROUPS + group
        found += (load_scales(t.scales, step.expert, row, block, start < WIDTH, FORM),)
    return found


@gluon.jit
def _decode(codes: Shared, scales: tl.tuple, stage: Shared, FORM: gl.constexpr) -> None:
    """Half a stage at a time, which is all that the registers hold."""
    LINE: gl.constexpr = codes.shape[1]
    GROUPS: gl.constexpr = scales[0].shape[1]
    GROUPED: gl.constexpr = _by_line(GROUPS, LINE // GROUPS)
    for half in gl.static_range(2):
        found = codes.slice(half * _LINES, _LINES).load(_by_line(LINE))
        found = found.reshape(_LINES, GROUPS, LINE // GROUPS)
        found = gl.convert_layout(found, GROUPED, assert_trivial=True)
        if FORM.coding.format == "fp8":
            found = found.to(gl.float8e4nv, bitcast=True)
        factors = gl.convert_layout(scales[half], gl.SliceLayout(2, GROUPED), assert_trivial=True)
        values = decode(found, factors[:, :, None], FORM, stage.dtype)
        stage.slice(half * _LINES, _LINES).store(values.reshape(_LINES, BLOCK))
