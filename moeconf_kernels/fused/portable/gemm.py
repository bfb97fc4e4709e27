"""Rows times their expert's weight, with an activation or its gradient in the epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.decoding import Coding
from moeconf_kernels.fused.interpreter import dot, loop_bound, rounded, store
from moeconf_kernels.fused.portable.dactivation import differentiate
from moeconf_kernels.fused.portable.packed import Groups, load_group_scales, load_packed
from moeconf_kernels.fused.schedule import Tile
from moeconf_kernels.fused.tiling import find_row_tile, halves, place_of, visit
from moeconf_kernels.fused.tma import rows_at


class Form(NamedTuple):
    """What is fixed when the kernel is compiled."""

    experts: int
    columns: int
    depth: int
    expert_stride: int
    column_stride: int
    depth_stride: int
    top_k: int
    gather: bool
    activation: str | None
    """An `Activation`'s key."""
    paired: bool
    """A tile's left half is gate columns, and its right half is their linear columns."""
    backward: bool
    """The GEMM gives the activation's gradient, to be taken back through it."""
    tile_rows: int
    tile_columns: int
    tile_depth: int
    across: int
    """Column tiles."""
    persistent: bool
    tf32: bool
    rank: int
    """Of the low-rank term; 0 without one."""
    factor_by_expert: int
    factor_by_column: int
    factor_by_rank: int
    coding: Coding | None
    """Of a packed weight, which has no strides."""
    group: int
    """Of a packed weight: so many neighbours in memory always lie in one tile and one block."""


class Tensors(NamedTuple):
    """The kernel's arguments: pointers or TMA descriptors. Those that a form omits are None."""

    source: tl.tensor
    weight: tl.tensor
    """Its codes, if it is packed."""
    places: tl.tensor
    scales: tl.tensor
    bias: tl.tensor
    out: tl.tensor
    """Backward: the gradient of `preact`."""
    activated: tl.tensor
    """Backward: times the routing weight."""
    preact: tl.tensor
    weights: tl.tensor
    """Backward: the routing weights. Forward: a factor for each row."""
    shares: tl.tensor
    projected: tl.tensor
    """With `factor`, the low-rank term."""
    factor: tl.tensor
    slot_of_row: tl.tensor


@triton.jit
def gemm(
    source: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    activated: tl.tensor,
    preact: tl.tensor,
    weights: tl.tensor,
    shares: tl.tensor,
    projected: tl.tensor,
    factor: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    t = Tensors(
        source,
        weight,
        places,
        scales,
        bias,
        out,
        activated,
        preact,
        weights,
        shares,
        projected,
        factor,
        slot_of_row,
    )
    if FORM.persistent:
        turns = schedule.my_turns(schedule.count_row_tiles(table) * FORM.across)
        for turn in tl.range(loop_bound(turns), flatten=True):
            _compute(t, schedule.row_tile(table, turn, turns, FORM.experts, FORM.across), FORM)
    else:
        tile = _only_tile(offsets, table, FORM)
        if tile.count > 0:
            _compute(t, tile, FORM)


@triton.jit
def _only_tile(offsets: tl.tensor, table: tl.tensor, FORM: tl.constexpr) -> Tile:
    if FORM.tile_rows == schedule.TILE_ROWS:
        return schedule.listed_row_tile(table, tl.program_id(0), True, FORM.experts, FORM.across)
    else:
        down, across = visit(tl.program_id(0), tl.num_programs(0) // FORM.across, FORM.across)
        expert, start, count = find_row_tile(offsets, down, FORM.experts, FORM.tile_rows)
        return Tile(expert, start, tl.minimum(count, FORM.tile_rows), 0 * down, across)


@triton.jit
def _compute(t: Tensors, tile: Tile, FORM: tl.constexpr) -> None:
    # Rows past the expert's last repeat it, so that loads need no mask along them.
    origin = tile.start + tl.minimum(tl.arange(0, FORM.tile_rows), tile.count - 1)
    place = place_of(tile.expert, t.places)
    if FORM.gather:
        origin = tl.load(t.slot_of_row + origin) // FORM.top_k
    total = tl.full((FORM.tile_rows, FORM.tile_columns), 0, tl.float32)
    if t.scales is None:
        for done in range(0, FORM.depth, FORM.tile_depth):
            left = _load_source(t.source, tile, origin, done, FORM)
            total = dot(left, _load_weight(t.weight, place, tile, done, FORM), total, FORM.tf32)
    else:
        total = _multiply_packed(t, tile, origin, total, FORM)
    if t.factor is not None:
        total = _add_low_rank(t, tile, total, FORM)
    if t.bias is not None:
        column, inside = _columns(tile, FORM)
        bias = t.bias + tile.expert.to(tl.int64) * FORM.columns + column
        total += tl.load(bias, inside, other=0.0).to(tl.float32)
    if FORM.backward:
        _write_gradients(t, tile, total, FORM)
    else:
        if t.weights is not None:
            lane = tl.arange(0, FORM.tile_rows)[:, None]
            total *= tl.load(t.weights + tile.start + lane, lane < tile.count).to(tl.float32)
        _write_outputs(t, tile, total, FORM)


@triton.jit
def _add_low_rank(t: Tensors, tile: Tile, total: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    STEP: tl.constexpr = FORM.rank if FORM.rank < FORM.tile_depth else FORM.tile_depth
    rank = tl.arange(0, STEP)
    row = tile.start + tl.minimum(tl.arange(0, FORM.tile_rows), tile.count - 1)
    column, inside = _columns(tile, FORM)
    lefts = t.projected + row.to(tl.int64)[:, None] * FORM.rank + rank[None, :]
    matrix = t.factor + tile.expert.to(tl.int64) * FORM.factor_by_expert
    rights = matrix + column * FORM.factor_by_column + rank[:, None] * FORM.factor_by_rank
    for done in range(0, FORM.rank, STEP):
        right = tl.load(rights + done * FORM.factor_by_rank, inside, other=0.0)
        total = dot(tl.load(lefts + done), right, total, FORM.tf32)
    return total


@triton.jit
def _columns(tile: Tile, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tile's columns, and which of them exist."""
    return _columns_at(tl.arange(0, FORM.tile_columns)[None, :], tile, FORM)


@triton.jit
def _columns_at(lane: tl.tensor, tile: Tile, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if FORM.paired:
        HALF: tl.constexpr = FORM.tile_columns // 2
        gate = tile.across * HALF + lane % HALF
        return gate + lane // HALF * (FORM.columns // 2), gate < FORM.columns // 2
    else:
        column = tile.across * FORM.tile_columns + lane
        return column, column < FORM.columns


@triton.jit
def _depths(done: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """One step's places along the sum, and which of them exist."""
    return _depths_at(tl.arange(0, FORM.tile_depth), done, FORM)


@triton.jit
def _depths_at(lane: tl.tensor, done: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    left = FORM.tile_depth if FORM.depth % FORM.tile_depth == 0 else FORM.depth - done
    return done + lane, lane < left


@triton.jit
def _load_source(
    source: tl.tensor, tile: Tile, origin: tl.tensor, done: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    if isinstance(source, tl.tensor_descriptor):
        block = source.load(rows_at(tile.start, tile.count, 0, 0, done))
        return block.reshape(FORM.tile_rows, FORM.tile_depth)
    else:
        depth, deep = _depths(done, FORM)
        rows = source + origin.to(tl.int64)[:, None] * FORM.depth
        return tl.load(rows + depth[None, :], deep[None, :], other=0.0)


@triton.jit
def _load_weight(
    weight: tl.tensor, place: tl.tensor, tile: Tile, done: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """[depth, columns]"""
    if not isinstance(weight, tl.tensor_descriptor):
        column, inside = _columns(tile, FORM)
        depth, deep = _depths(done, FORM)
        weight += place.to(tl.int64) * FORM.expert_stride
        columns = weight + column.to(tl.int64) * FORM.column_stride
        at = columns + depth.to(tl.int64)[:, None] * FORM.depth_stride
        return tl.load(at, deep[:, None] & inside, other=0.0)
    elif FORM.depth_stride == 1:
        block = weight.load([place.to(tl.int32), 0, tile.across * weight.block_shape[2], done])
        return block.reshape(FORM.tile_columns, FORM.tile_depth).T
    else:
        block = weight.load([place.to(tl.int32), done, tile.across * FORM.tile_columns])
        return block.reshape(FORM.tile_depth, FORM.tile_columns)


@triton.jit
def _multiply_packed(
    t: Tensors, tile: Tile, origin: tl.tensor, total: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    # Scales are loaded a step ahead, into registers. Left to the compiler's pipeline, they would
    # come through shared memory in copies of four bytes, which take longer than the codes do.
    LAST: tl.constexpr = (FORM.depth - 1) // FORM.tile_depth * FORM.tile_depth
    scales = load_group_scales(t.scales, _groups(tile, 0, FORM), FORM)
    for done in range(0, FORM.depth, FORM.tile_depth):
        following = _groups(tile, tl.minimum(done + FORM.tile_depth, LAST), FORM)
        next_scales = load_group_scales(t.scales, following, FORM)
        left = _load_source(t.source, tile, origin, done, FORM)
        right = load_packed(t.weight, scales, _groups(tile, done, FORM), FORM, left.dtype)
        total, scales = dot(left, right, total, FORM.tf32), next_scales
    return total


@triton.jit
def _groups(tile: Tile, done: tl.tensor, FORM: tl.constexpr) -> Groups:
    """In memory's order, so that neighbouring threads take neighbouring groups."""
    first = FORM.group * tl.arange(0, FORM.tile_columns * FORM.tile_depth // FORM.group)[:, None]
    if FORM.coding.transposed:
        depth, deep = _depths_at(first // FORM.tile_columns, done, FORM)
        column, inside = _columns_at(first % FORM.tile_columns, tile, FORM)
        return Groups(tile.expert, depth, column, deep & inside)
    else:
        column, inside = _columns_at(first // FORM.tile_depth, tile, FORM)
        depth, deep = _depths_at(first % FORM.tile_depth, done, FORM)
        return Groups(tile.expert, column, depth, deep & inside)


@triton.jit
def _write_outputs(t: Tensors, tile: Tile, total: tl.tensor, FORM: tl.constexpr) -> None:
    ACTIVATION: tl.constexpr = parse(FORM.activation)
    HALF: tl.constexpr = FORM.tile_columns // 2
    left, right = halves(total)
    first = tile.across * FORM.tile_columns
    if t.out is not None:
        if FORM.paired:
            _write(t.out, tile, 0, tile.across * HALF, left, FORM.columns // 2, 2)
            _write(t.out, tile, 1, tile.across * HALF, right, FORM.columns // 2, 2)
        else:
            _write(t.out, tile, 0, first, left, FORM.columns, 1)
            _write(t.out, tile, 0, first + HALF, right, FORM.columns, 1)
    if ACTIVATION is not None:
        if ACTIVATION.gated:
            if ACTIVATION.interleaved:
                left, right = total.reshape(FORM.tile_rows, HALF, 2).split()
            value = activate(left, right, ACTIVATION)[0]
            _write(t.activated, tile, 0, tile.across * HALF, value, FORM.columns // 2, 1)
        else:
            left, right = activate(left, left, ACTIVATION)[0], activate(right, right, ACTIVATION)[0]
            _write(t.activated, tile, 0, first, left, FORM.columns, 1)
            _write(t.activated, tile, 0, first + HALF, right, FORM.columns, 1)


@triton.jit
def _write(
    target: tl.tensor,
    tile: Tile,
    part: int,
    first: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Write the tile's rows from column `first` on, in one of the target's PARTS of WIDTH each."""
    if isinstance(target, tl.tensor_descriptor):
        values = rounded(block, target.dtype).reshape(target.block_shape)
        target.store(rows_at(tile.start, tile.count, part, 0, first), values)
    else:
        lane = tl.arange(0, block.shape[0])[:, None]
        column = (first + tl.arange(0, block.shape[1]))[None, :]
        rows = target + ((tile.start + lane).to(tl.int64) * PARTS + part) * WIDTH
        store(rows + column, block, (lane < tile.count) & (column < WIDTH))


@triton.jit
def _write_gradients(t: Tensors, tile: Tile, total: tl.tensor, FORM: tl.constexpr) -> None:
    lane = tl.arange(0, FORM.tile_rows)
    row, routed = (tile.start + lane).to(tl.int64), lane < tile.count
    if FORM.gather:
        weight = tl.load(t.weights + tl.load(t.slot_of_row + row, routed, other=0))
    else:
        weight = tl.load(t.weights + row, routed, other=0.0)
    # Blocks of 64 columns are as much as the registers hold beside the accumulator.
    if FORM.tile_columns <= 64:
        blocks = (total,)
    elif FORM.tile_columns == 128:
        blocks = halves(total)
    else:
        left, right = halves(total)
        blocks = halves(left) + halves(right)
    KEY: tl.constexpr = FORM.activation
    share = tl.full((FORM.tile_rows,), 0, tl.float32)
    for i in tl.static_range(len(blocks)):
        first = tile.across * FORM.tile_columns + 64 * i
        share += differentiate(
            blocks[i],
            weight,
            t.preact,
            t.out,
            t.activated,
            row,
            routed,
            first,
            FORM.columns,
            KEY,
        )
    tl.store(t.shares + row * FORM.across + tile.across, share, routed)
