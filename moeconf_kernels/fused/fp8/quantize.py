"""The kernels that only quantize, with their launchers."""

import triton
import triton.language as tl
from torch import Tensor

from moeconf_kernels.blockwise import scales_are_powers_of_two
from moeconf_kernels.fused.fp8 import e4m3, strips
from moeconf_kernels.fused.fp8.e4m3 import BLOCK
from moeconf_kernels.fused.fp8.operands import Squares, Weight, empty_squares, empty_weight
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import AnyRouting
from moeconf_kernels.fused.scattered import Matrices, base_of, places_of
from moeconf_kernels.fused.tiling import place_of


def quantize_tokens(
    by_token: Tensor, routing: AnyRouting, rows: bool, transposed: bool
) -> tuple[Squares | None, Squares | None]:
    """Gather each row's token, for a GEMM that sums along the rows and one that sums down them."""
    cut = strips.Cut(
        routing.experts,
        by_token.shape[1],
        lines=64,
        plain=rows,
        transposed=transposed,
        powers_of_two=scales_are_powers_of_two(),
    )
    first, second = (
        empty_squares(routing, cut.width) if asked else None for asked in (rows, transposed)
    )
    arguments = by_token, routing.slot_of_row, routing.schedule, *parts(first), *parts(second)
    launch(_quantize_tokens, strips.programs(routing, cut), arguments, (cut, routing.top_k))
    return first, second


def quantize_weight(weight: Matrices) -> Weight:
    """A transpose takes a launch of its own. If one kernel stores the same E4M3 values in two
    layouts, the assembler of Triton 3.6 can leave half of them unwritten."""
    out = empty_weight(base_of(weight), *weight.shape)
    experts, deep, across, _ = out.scales.shape
    arguments, constants = (
        (base_of(weight), places_of(weight), *out),
        (across, deep, *weight.stride(), scales_are_powers_of_two()),
    )
    launch(_quantize_weight, experts * across * deep, arguments, constants, num_warps=8)
    return out


def parts(operand: Squares | None) -> tuple[Tensor | None, Tensor | None]:
    return operand or (None, None)


@triton.jit
def _quantize_tokens(
    by_token: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    columns: tl.tensor,
    column_scales: tl.tensor,
    CUT: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    tile = strips.my_tile(table, CUT)
    for TRANSPOSED in tl.static_range(1 - CUT.plain, 1 + CUT.transposed):
        if strips.is_mine(tile, CUT, TRANSPOSED):
            strip = strips.my_strip(tile, slot_of_row, CUT, TRANSPOSED)
            starts = by_token + (strip.slot // TOP_K).to(tl.int64) * CUT.width + strip.left
            block = strips.load(starts, strip, CUT.lines if TRANSPOSED else BLOCK)
            out = (columns, column_scales) if TRANSPOSED else (rows, row_scales)
            strips.store(out, strip, strip.left, block, CUT.width, TRANSPOSED, CUT)


@triton.jit
def _quantize_weight(
    weight: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    ACROSS: tl.constexpr,
    DEEP: tl.constexpr,
    BY_EXPERT: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    BY_DEPTH: tl.constexpr,
    POWERS_OF_TWO: tl.constexpr,
) -> None:
    expert, within = tl.program_id(0) // (ACROSS * DEEP), tl.program_id(0) % (ACROSS * DEEP)
    if BY_DEPTH < BY_COLUMN:  # neighbours read neighbouring memory
        across, deep = within // DEEP, within % DEEP
    else:
        across, deep = within % ACROSS, within // ACROSS
    line = tl.arange(0, BLOCK).to(tl.int64)
    weight += place_of(expert, places).to(tl.int64) * BY_EXPERT
    column, depth = across * BLOCK + line[:, None], deep * BLOCK + line[None, :]
    block = tl.load(weight + column * BY_COLUMN + depth * BY_DEPTH).to(tl.float32)
    forth, back = e4m3.scales_for(tl.max(tl.abs(block)), POWERS_OF_TWO)
    square = (expert * DEEP + deep) * ACROSS + across
    e4m3.store_lines(values, scales, square * BLOCK, e4m3.encode(block * forth), back)
