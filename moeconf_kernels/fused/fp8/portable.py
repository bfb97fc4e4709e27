"""The FP8 GEMMs in plain Triton, which the interpreter runs too. A program takes half a square."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.fp8 import e4m3, tiles
from moeconf_kernels.fused.fp8.e4m3 import BLOCK, SQUARE
from moeconf_kernels.fused.fp8.operands import Squares, Weight
from moeconf_kernels.fused.fp8.tiles import Form
from moeconf_kernels.fused.interpreter import loop_bound, store
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import AnyRouting, most_tiles
from moeconf_kernels.fused.scattered import Matrices, base_of, places_of
from moeconf_kernels.fused.schedule import Tile
from moeconf_kernels.fused.tiling import place_of

HALF = tl.constexpr(BLOCK.value // 2)
_OPTIONS = {"num_warps": 4, "num_stages": 4}


def gemm(
    rows: Squares,
    weight: Weight,
    bias: Tensor | None,
    bias_factors: Tensor | None,
    routing: AnyRouting,
    dtype: torch.dtype,
) -> Tensor:
    experts, left, right, _ = weight.scales.shape
    out = rows.scales.new_empty((routing.rows, right * BLOCK.value), dtype=dtype)
    arguments = *rows, *weight, bias, bias_factors, out, routing.schedule
    programs = 2 * most_tiles(routing, BLOCK.value) * right
    launch(_gemm, programs, arguments, (Form(experts, left, right),), **_OPTIONS)
    return out


def wgrad(
    left: Squares, right: Squares, routing: AnyRouting, out: Matrices, accumulate: bool = False
) -> None:
    form = Form(routing.experts, left.scales.shape[1], right.scales.shape[1], True, accumulate)
    arguments = *left, *right, base_of(out), places_of(out), routing.schedule
    programs = 2 * form.experts * form.left * form.right
    launch(_wgrad, programs, arguments, (form, *out.stride()), **_OPTIONS)


@triton.jit
def _gemm(
    left: tl.tensor,
    left_scales: tl.tensor,
    right: tl.tensor,
    right_scales: tl.tensor,
    bias: tl.tensor,
    bias_factors: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    tile = schedule.listed_row_tile(table, tl.program_id(0) // 2, True, FORM.experts, FORM.right)
    if tl.program_id(0) % 2 * HALF < tile.count:
        total, line = _multiply(left, left_scales, right, right_scales, tile, FORM)
        row, present = (tile.start + line).to(tl.int64), line < tile.count
        column = tile.across * BLOCK + tl.arange(0, BLOCK)[None, :]
        if bias is not None:
            term = tl.load(bias + tile.expert.to(tl.int64) * FORM.right * BLOCK + column)
            term = term.to(tl.float32)
            if bias_factors is not None:
                term *= tl.load(bias_factors + row, present, other=0.0).to(tl.float32)[:, None]
            total += term
        store(out + row[:, None] * FORM.right * BLOCK + column, total, present[:, None])


@triton.jit
def _wgrad(
    left: tl.tensor,
    left_scales: tl.tensor,
    right: tl.tensor,
    right_scales: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    FORM: tl.constexpr,
    BY_EXPERT: tl.constexpr,
    BY_ROW: tl.constexpr,
    BY_COLUMN: tl.constexpr,
) -> None:
    tile = schedule.listed_wgrad_tile(table, tl.program_id(0) // 2, True, FORM.left, FORM.right)
    total, line = _multiply(left, left_scales, right, right_scales, tile, FORM)
    row = (tile.down * BLOCK + line).to(tl.int64)[:, None]
    column = (tile.across * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    out += place_of(tile.expert, places).to(tl.int64) * BY_EXPERT
    out += row * BY_ROW + column * BY_COLUMN
    if FORM.accumulate:
        total += tl.load(out).to(tl.float32)
    store(out, total, None)


@triton.jit
def _multiply(
    left: tl.tensor,
    left_scales: tl.tensor,
    right: tl.tensor,
    right_scales: tl.tensor,
    tile: Tile,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This program's half of the tile, and which of the tile's rows those are."""
    first_left, first_right, steps = tiles.first_squares(tile, tile.across, FORM)
    line, lane = tl.program_id(0) % 2 * HALF + tl.arange(0, HALF), tl.arange(0, BLOCK)
    total = tl.zeros((HALF, BLOCK), tl.float32)
    for step in range(loop_bound(steps + 0 * tile.count)):
        i = (first_left + step * tiles.left_stride(FORM)).to(tl.int64)
        j = (first_right + step * FORM.right).to(tl.int64)
        product = e4m3.dot(
            tl.load(left + i * SQUARE + (line[:, None] * BLOCK + lane[None, :])),
            tl.load(right + j * SQUARE + (lane[None, :] * BLOCK + lane[:, None])),
        )
        scale = tl.load(left_scales + i * BLOCK + line)
        if FORM.wgrad:
            product *= tl.load(right_scales + j * BLOCK + lane)[None, :]
        else:
            scale *= tl.load(right_scales + j * BLOCK)
        total += product * scale[:, None]
    return total, line
