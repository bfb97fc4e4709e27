"""Both FP8 GEMMs as one persistent, warp-specialised kernel.

One warp loads squares and their scales into a ring in shared memory. Two warp groups each take one
side of a 128 x 256 tile, in two halves that share the columns' scales. The tensor cores sum FP8
products in fewer bits than float32 has, so each product starts from zero and is then added to the
total, times its scales. While one group adds, the other has the tensor cores, so all else that a
group does is done under its own MMAs.

The ring leaves little room through which results could leave. So after each tile the loader lends
the groups a stage, which they hand back early in the next tile.
"""

from typing import NamedTuple

import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.fp8 import tiles
from moeconf_kernels.fused.fp8.e4m3 import BLOCK, SQUARE
from moeconf_kernels.fused.hopper.blocks import (
    SWIZZLED,
    SWIZZLED_FLOAT32,
    Descriptor,
    Shared,
    halves,
)
from moeconf_kernels.fused.hopper.compat import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    reinterpret,
    sync_warps,
    tma,
    tma_add,
    tma_load,
    tma_store,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from moeconf_kernels.fused.hopper.descriptors import weights_at
from moeconf_kernels.fused.hopper.ring import STAGES, allocate_barriers
from moeconf_kernels.fused.schedule import Tile
from moeconf_kernels.fused.tiling import place_of
from moeconf_kernels.fused.tma import rows_at

ROWS = gl.constexpr(BLOCK.value // 2)
"""Those of one MMA."""
LOADER_REGISTERS = gl.constexpr(24)
MULTIPLIER_REGISTERS = gl.constexpr(240)
VALUES = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=8, rank=2))
SCALES = gl.constexpr(gl.NVMMASharedLayout(0, element_bitwidth=32, rank=1))
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
BY_ROW = gl.constexpr(gl.SliceLayout(1, PRODUCT.value))
BY_COLUMN = gl.constexpr(gl.SliceLayout(0, PRODUCT.value))


class Tensors(NamedTuple):
    left: Descriptor
    left_scales: Descriptor
    right: Descriptor
    right_scales: Descriptor
    bias: tl.tensor
    bias_factors: tl.tensor
    out: Descriptor
    places: tl.tensor
    table: tl.tensor


class Ring(NamedTuple):
    """A stage has one square on the left and two on the right."""

    left: Shared
    left_scales: Shared
    right: Shared
    right_scales: Shared
    landed: Shared
    vacant: Shared


@gluon.jit
def gemm_fp8(
    left: Descriptor,
    left_scales: Descriptor,
    right: Descriptor,
    right_scales: Descriptor,
    bias: tl.tensor,
    bias_factors: tl.tensor,
    out: Descriptor,
    places: tl.tensor,
    table: tl.tensor,
    FORM: gl.constexpr,
) -> None:
    t = Tensors(left, left_scales, right, right_scales, bias, bias_factors, out, places, table)
    ring = _allocate_ring()
    strips = _allocate_strip(out.dtype), _allocate_strip(out.dtype)
    gl.warp_specialize(
        [
            (_multiply, (t, ring, strips[0], FORM, gl.constexpr(0))),
            (_multiply, (t, ring, strips[1], FORM, gl.constexpr(1))),
            (_load, (t, ring, FORM)),
        ],
        [4, 1],
        [MULTIPLIER_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _allocate_ring() -> Ring:
    landed, vacant = allocate_barriers(1)
    return Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, BLOCK, BLOCK], VALUES),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK], SCALES),
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, 2 * BLOCK, BLOCK], VALUES),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * BLOCK], SCALES),
        landed,
        vacant,
    )


@gluon.jit
def _allocate_strip(dtype: gl.constexpr) -> Shared:
    """Results leave in strips that are 128 bytes wide."""
    if dtype == gl.float32:
        return gl.allocate_shared_memory(dtype, [ROWS, 32], SWIZZLED_FLOAT32)
    else:
        return gl.allocate_shared_memory(dtype, [ROWS, 64], SWIZZLED)


@gluon.jit
def _count_turns(t: Tensors, FORM: gl.constexpr) -> tl.tensor:
    down = FORM.experts * FORM.left if FORM.wgrad else schedule.count_row_tiles(t.table)
    return schedule.my_turns(down * ((FORM.right + 1) // 2))


@gluon.jit
def _find_tile(t: Tensors, turn: tl.tensor, turns: tl.tensor, FORM: gl.constexpr) -> Tile:
    if FORM.wgrad:
        return schedule.wgrad_tile(t.table, turn, turns, FORM.left, (FORM.right + 1) // 2)
    else:
        return schedule.row_tile(t.table, turn, turns, FORM.experts, (FORM.right + 1) // 2)


@gluon.jit
def _advance(stage: tl.tensor, phase: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    last = stage == STAGES - 1
    return gl.where(last, 0, stage + 1), phase ^ last.to(gl.int32)


@gluon.jit
def _load(t: Tensors, ring: Ring, FORM: gl.constexpr) -> None:
    """Where a row of squares is odd, its last tile gets one too many, whose result is dropped."""
    BYTES: gl.constexpr = 3 * (SQUARE + 4 * BLOCK)
    stage, phase, turns = 0, 1, _count_turns(t, FORM)
    for turn in range(turns):
        tile = _find_tile(t, turn, turns, FORM)
        left, right, steps = tiles.first_squares(tile, 2 * tile.across, FORM)
        for _ in range(steps):
            mbarrier.wait(ring.vacant.index(stage), phase)
            landed = ring.landed.index(stage)
            mbarrier.expect(landed, BYTES)
            tma_load(t.left, [left * BLOCK, 0], landed, ring.left.index(stage))
            tma_load(t.right, [right * BLOCK, 0], landed, ring.right.index(stage))
            tma_load(t.left_scales, [left * BLOCK], landed, ring.left_scales.index(stage))
            tma_load(t.right_scales, [right * BLOCK], landed, ring.right_scales.index(stage))
            left, right = left + tiles.left_stride(FORM), right + FORM.right
            stage, phase = _advance(stage, phase)
        mbarrier.wait(ring.vacant.index(stage), phase)
        mbarrier.arrive(ring.landed.index(stage))  # lent, with nothing in it
        stage, phase = _advance(stage, phase)


@gluon.jit
def _half(buffer: Shared, stage: tl.tensor, HALF: gl.constexpr) -> Shared:
    """The upper or lower half of a stage."""
    if len(buffer.shape) == 2:
        cut = reinterpret(buffer, buffer.dtype, [2 * STAGES, buffer.shape[1] // 2], SCALES)
    else:
        cut = reinterpret(buffer, buffer.dtype, [2 * STAGES, buffer.shape[1] // 2, BLOCK], VALUES)
    return cut.index(2 * stage + HALF)


@gluon.jit
def _multiply(t: Tensors, ring: Ring, own: Shared, FORM: gl.constexpr, SIDE: gl.constexpr) -> None:
    stage, phase, turns, borrowed = 0, 0, _count_turns(t, FORM), -1
    for turn in range(turns):
        tile = _find_tile(t, turn, turns, FORM)
        steps = tiles.first_squares(tile, 0, FORM)[2]
        upper, lower, stage, phase = _sum(ring, stage, phase, steps, borrowed, FORM, SIDE)
        if t.bias is not None:
            upper += _bias(t, tile, 2 * tile.across + SIDE, FORM, 0)
            lower += _bias(t, tile, 2 * tile.across + SIDE, FORM, 1)

        mbarrier.wait(ring.landed.index(stage), phase)
        slots, borrowed = _slots(ring, stage, own, SIDE), stage
        stage, phase = _advance(stage, phase)
        if steps > 0 if FORM.accumulate else True:
            strips = _strips(upper, own.dtype) + _strips(lower, own.dtype)
            _write(t, tile, strips, slots, FORM, SIDE)
    tma.store_wait(0)


@gluon.jit
def _sum(
    ring: Ring,
    stage: tl.tensor,
    phase: tl.tensor,
    steps: tl.tensor,
    borrowed: tl.tensor,
    FORM: gl.constexpr,
    SIDE: gl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A side's two totals, and the stage and phase after them. It hands `borrowed` back."""
    # Releasing a stage under the next step's MMAs is faster, except in a wgrad.
    LATE: gl.constexpr = not FORM.wgrad
    upper = gl.zeros([ROWS, BLOCK], gl.float32, PRODUCT)
    lower = gl.zeros([ROWS, BLOCK], gl.float32, PRODUCT)
    product = gl.zeros([ROWS, BLOCK], gl.float32, PRODUCT)
    mbarrier.wait(ring.landed.index(stage), phase, pred=steps > 0)
    for step in range(steps):
        pending = _start(ring, stage, product, 0, SIDE)
        if LATE:
            _release(ring, _before(stage), step > 0)
        scale = _half(ring.left_scales, stage, 0).load(BY_ROW)[:, None]
        factor = _right_scales(ring, stage, SIDE, FORM)
        product = warpgroup_mma_wait(0, deps=(pending,))
        upper = _add(upper, product, scale, factor, FORM)

        pending = _start(ring, stage, product, 1, SIDE)
        scale = _half(ring.left_scales, stage, 1).load(BY_ROW)[:, None]
        if step == 1 and borrowed >= 0:
            tma.store_wait(1)  # the last strip is the group's own
            _release(ring, borrowed, True)
        following, phase = _advance(stage, phase)
        mbarrier.wait(ring.landed.index(following), phase, pred=step + 1 < steps)
        product = warpgroup_mma_wait(0, deps=(pending,))
        if not LATE:
            _release(ring, stage, True)
        lower = _add(lower, product, scale, factor, FORM)
        stage = following
    if LATE:
        _release(ring, _before(stage), steps > 0)
    if steps < 2 and borrowed >= 0:
        tma.store_wait(0)
        _release(ring, borrowed, True)
    return upper, lower, stage, phase


@gluon.jit
def _before(stage: tl.tensor) -> tl.tensor:
    return gl.where(stage == 0, STAGES, stage) - 1


@gluon.jit
def _release(ring: Ring, stage: tl.tensor, when: tl.tensor) -> None:
    sync_warps()  # one thread arrives for all four warps
    mbarrier.arrive(ring.vacant.index(stage), pred=when)


@gluon.jit
def _start(
    ring: Ring, stage: tl.tensor, spent: tl.tensor, HALF: gl.constexpr, SIDE: gl.constexpr
) -> tl.tensor:
    """Start half of the left square times one on the right, into the registers of `spent`."""
    left, right = _half(ring.left, stage, HALF), _half(ring.right, stage, SIDE).permute((1, 0))
    return warpgroup_mma(left, right, spent, use_acc=False, is_async=True)


@gluon.jit
def _right_scales(
    ring: Ring, stage: tl.tensor, SIDE: gl.constexpr, FORM: gl.constexpr
) -> tl.tensor:
    if FORM.wgrad:
        return _half(ring.right_scales, stage, SIDE).load(BY_COLUMN)[None, :]
    else:  # a weight's are all the same, so some of them can stand beside the rows'
        quarters = reinterpret(ring.right_scales, gl.float32, [4 * STAGES, ROWS], SCALES)
        return quarters.index(4 * stage + 2 * SIDE).load(BY_ROW)[:, None]


@gluon.jit
def _add(
    total: tl.tensor, product: tl.tensor, left: tl.tensor, right: tl.tensor, FORM: gl.constexpr
) -> tl.tensor:
    """Marked impure, so that it is not put off until the next product, which would spill."""
    if FORM.wgrad:
        product *= right
    else:
        left *= right
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [product, left, total],
        gl.float32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def _slots(ring: Ring, stage: tl.tensor, own: Shared, SIDE: gl.constexpr) -> tuple[Shared, ...]:
    """A warp group's four strips: three in its half of a stage, and its own."""
    left = reinterpret(ring.left, own.dtype, [2 * STAGES, ROWS, own.shape[1]], own.layout)
    right = reinterpret(ring.right, own.dtype, [4 * STAGES, ROWS, own.shape[1]], own.layout)
    at = 2 * stage + SIDE
    return left.index(at), right.index(2 * at), right.index(2 * at + 1), own


@gluon.jit
def _bias(
    t: Tensors, tile: Tile, square: tl.tensor, FORM: gl.constexpr, HALF: gl.constexpr
) -> tl.tensor:
    at = (tile.expert.to(gl.int64) * FORM.right + square) * BLOCK + gl.arange(0, BLOCK, BY_COLUMN)
    term = gl.load(t.bias + at, square < FORM.right, other=0.0).to(gl.float32)[None, :]
    if t.bias_factors is not None:
        row = HALF * ROWS + gl.arange(0, ROWS, BY_ROW)
        factors = gl.load(t.bias_factors + tile.start + row, row < tile.count, other=0.0)
        term *= factors.to(gl.float32)[:, None]
    return term


@gluon.jit
def _strips(total: tl.tensor, dtype: gl.constexpr) -> tuple[tl.tensor, ...]:
    left, right = halves(total.to(dtype))
    if dtype == gl.float32:
        return halves(left) + halves(right)
    else:
        return left, right


@gluon.jit
def _write(
    t: Tensors,
    tile: Tile,
    strips: tl.tuple,
    slots: tl.tuple,
    FORM: gl.constexpr,
    SIDE: gl.constexpr,
) -> None:
    """The last strips leave during the next tile's MMAs."""
    SLOTS: gl.constexpr = len(slots)
    place = place_of(tile.expert, t.places)
    for first in gl.static_range(0, len(strips), SLOTS):
        tma.store_wait(0)  # one thread waits for the strips' last use, the rest for that thread
        sync_warps()
        for slot in gl.static_range(SLOTS):
            slots[slot].store(strips[first + slot])
        fence_async_shared()
        sync_warps()
        for slot in gl.static_range(SLOTS):
            before = (first + slot) * slots[0].shape[1]
            half, column = before // BLOCK, (2 * tile.across + SIDE) * BLOCK + before % BLOCK
            if FORM.wgrad:
                at = weights_at(place, 2 * tile.down + half, column, False)
            else:
                at = rows_at(tile.start, tile.count, 0, half * ROWS, column)
            strip = reinterpret(slots[slot], t.out.dtype, t.out.block_shape, t.out.layout)
            if FORM.accumulate:
                tma_add(t.out, at, strip)
            else:
                tma_store(t.out, at, strip)
