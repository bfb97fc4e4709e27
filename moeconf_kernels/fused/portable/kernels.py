"""The device code of the portable products."""

import triton
import triton.language as tl

from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.interpreter import dot, loop_bound, store
from moeconf_kernels.fused.tiling import find_row_tile, visit


@triton.jit
def row_product(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    product: tl.tensor,
    activated: tl.tensor,
    offsets: tl.tensor,
    slot_of_row: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION_KEY: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One tile of `source @ weight[expert].T + bias[expert]`, and of its activation.

    With `slot_of_row`, `source` holds tokens and is gathered. With a gate the product has two
    columns for each of the WIDTH activated ones, and a tile takes both.
    """
    ACTIVATION: tl.constexpr = parse(ACTIVATION_KEY)
    GATED: tl.constexpr = ACTIVATION is not None and ACTIVATION.gated
    column_tiles = (WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    row_tile, column_tile = visit(
        tl.program_id(0), tl.num_programs(0) // column_tiles, column_tiles
    )
    expert, start, count = find_row_tile(offsets, row_tile, EXPERTS, TILE_ROWS)
    if count == 0:
        return

    # Rows past the expert's last repeat it, so that loads need no mask along them.
    lane = tl.arange(0, TILE_ROWS)
    row = (start + tl.minimum(lane, count - 1)).to(tl.int64)
    origin = row
    if slot_of_row is not None:
        origin = (tl.load(slot_of_row + row) // TOP_K).to(tl.int64)
    column = (column_tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    inside = column < WIDTH
    gate_column = 2 * column if GATED and ACTIVATION.interleaved else column
    TO_LINEAR: tl.constexpr = 1 if GATED and ACTIVATION.interleaved else WIDTH
    linear_column = gate_column + TO_LINEAR

    depth = tl.arange(0, TILE_DEPTH)
    left = source + origin[:, None] * DEPTH + depth[None, :]
    right = (
        weight + expert.to(tl.int64) * expert_stride + depth[:, None].to(tl.int64) * depth_stride
    )
    gate_weight = right + gate_column.to(tl.int64) * column_stride
    linear_weight = right + linear_column.to(tl.int64) * column_stride
    gate = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    linear = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for done in range(0, DEPTH, TILE_DEPTH):
        deep = depth < (TILE_DEPTH if DEPTH % TILE_DEPTH == 0 else DEPTH - done)
        block = tl.load(left + done, deep[None, :], other=0.0)
        mask = deep[:, None] & inside
        gate = dot(block, tl.load(gate_weight, mask, other=0.0), gate, PRECISION)
        gate_weight += tl.cast(depth_stride, tl.int64) * TILE_DEPTH
        if GATED:
            linear = dot(block, tl.load(linear_weight, mask, other=0.0), linear, PRECISION)
            linear_weight += tl.cast(depth_stride, tl.int64) * TILE_DEPTH

    COLUMNS: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    if bias is not None:
        bias += expert.to(tl.int64) * COLUMNS
        gate += tl.load(bias + gate_column, inside, other=0.0).to(tl.float32)
        if GATED:
            linear += tl.load(bias + linear_column, inside, other=0.0).to(tl.float32)
    written = (lane < count)[:, None] & inside
    if product is not None:
        store(product + row[:, None] * COLUMNS + gate_column, gate, written)
        if GATED:
            store(product + row[:, None] * COLUMNS + linear_column, linear, written)
    if ACTIVATION is not None:
        value = activate(gate, linear, ACTIVATION)[0]
        store(activated + row[:, None] * WIDTH + column, value, written)


@triton.jit
def weight_gradient(
    by_token: tl.tensor,
    by_row: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    slot_of_row: tl.tensor,
    height_stride: tl.tensor,
    width_stride: tl.tensor,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One tile of one expert's `by_token[its tokens].T @ by_row[its rows]`; zero without rows."""
    down = (HEIGHT + TILE_ROWS - 1) // TILE_ROWS
    across = (WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    expert = tl.program_id(0) // (down * across)
    row_tile, column_tile = visit(tl.program_id(0) % (down * across), down, across)
    line = (row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = (column_tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]

    end = tl.load(offsets + expert + 1)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(loop_bound(tl.load(offsets + expert)), loop_bound(end), TILE_DEPTH):
        row = start + tl.arange(0, TILE_DEPTH)
        token = (tl.load(slot_of_row + row, row < end, other=0) // TOP_K).to(tl.int64)
        left_mask = (row < end)[None, :] & (line < HEIGHT)
        left = tl.load(by_token + token[None, :] * HEIGHT + line, left_mask, other=0.0)
        right_mask = (row < end)[:, None] & (column < WIDTH)
        right = tl.load(by_row + row.to(tl.int64)[:, None] * WIDTH + column, right_mask, other=0.0)
        total = dot(left, right, total, PRECISION)

    out += expert.to(tl.int64) * HEIGHT * WIDTH
    at = line.to(tl.int64) * height_stride + column.to(tl.int64) * width_stride
    store(out + at, total, (line < HEIGHT) & (column < WIDTH))
