"""The activation and its gradient. Both quantize what they compute, and write nothing wider."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.fp8 import e4m3, tiles
from moeconf_kernels.fused.fp8.e4m3 import BLOCK
from moeconf_kernels.fused.fp8.operands import Squares, empty_squares
from moeconf_kernels.fused.fp8.quantize import WARPS, parts
from moeconf_kernels.fused.interpreter import store
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import AnyRouting, most_tiles
from moeconf_kernels.fused.tiling import halves


class GradPreact(NamedTuple):
    """The pre-activation's gradient, in the form that each of fc1's gradients needs."""

    for_x: Squares | None
    for_weight: Squares | None
    for_bias: Tensor | None


def weighted_activation(
    preact: Tensor, weights: Tensor, routing: AnyRouting, activation: Activation
) -> Squares:
    """fc2's input: the activation times the routing weight."""
    width = preact.shape[1] // (2 if activation.gated else 1)
    out, across = empty_squares(routing, width), width // BLOCK.value
    arguments = preact, weights, routing.slot_of_row, routing.schedule, *out
    programs = most_tiles(routing, BLOCK.value) * across
    constants = routing.experts, across, activation.key
    launch(_activate, programs, arguments, constants, num_warps=WARPS)
    return out


def differentiate(
    grad: Tensor,
    preact: Tensor,
    weights: Tensor,
    routing: AnyRouting,
    activation: Activation,
    wanted: tuple[bool, bool, bool, bool],
) -> tuple[GradPreact, Squares | None, Tensor]:
    """Take the gradient of fc2's input back. `wanted` is for x, w1, b1 and w2.

    It also returns the transpose of that input, and float32 shares that add up to the gradient
    of each row's routing weight.
    """
    (rows, width), (for_x, for_w1, for_b1, for_w2) = grad.shape, wanted
    across = width // BLOCK.value
    out = GradPreact(
        empty_squares(routing, preact.shape[1]) if for_x else None,
        empty_squares(routing, preact.shape[1]) if for_w1 else None,
        torch.empty_like(preact) if for_b1 else None,
    )
    weighted = empty_squares(routing, width) if for_w2 else None
    shares = grad.new_empty((rows, across), dtype=torch.float32)
    inputs = grad, preact, weights, routing.slot_of_row, routing.schedule
    outputs = *parts(out.for_x), *parts(out.for_weight), out.for_bias, *parts(weighted), shares
    programs = most_tiles(routing, BLOCK.value) * across
    constants = routing.experts, across, activation.key
    launch(_differentiate, programs, inputs + outputs, constants, num_warps=WARPS)
    return out, weighted, shares


@triton.jit
def _activate(
    preact: tl.tensor,
    weights: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    EXPERTS: tl.constexpr,
    ACROSS: tl.constexpr,
    ACTIVATION_KEY: tl.constexpr,
) -> None:
    ACTIVATION: tl.constexpr = parse(ACTIVATION_KEY)
    tile, across = tiles.my_rows(table, EXPERTS, ACROSS)
    if tile.count > 0:
        row = (tile.start + tl.arange(0, BLOCK)).to(tl.int64)
        slot, present = tiles.slots_of(tile, slot_of_row)
        gate, linear = _load_preact(preact, row, present, across, ACROSS, ACTIVATION)
        weight = tl.load(weights + slot, present, other=0.0).to(tl.float32)[:, None]
        square = tiles.place_of_rows(tile) * ACROSS + across
        e4m3.store_rows(values, scales, square, activate(gate, linear, ACTIVATION)[0] * weight)


@triton.jit
def _differentiate(
    grad_weighted: tl.tensor,
    preact: tl.tensor,
    weights: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    columns: tl.tensor,
    column_scales: tl.tensor,
    unquantized: tl.tensor,
    weighted: tl.tensor,
    weighted_scales: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    ACROSS: tl.constexpr,
    ACTIVATION_KEY: tl.constexpr,
) -> None:
    ACTIVATION: tl.constexpr = parse(ACTIVATION_KEY)
    PARTS: tl.constexpr = 2 if ACTIVATION.gated else 1
    tile, across = tiles.my_rows(table, EXPERTS, ACROSS)
    if tile.count > 0:
        row, place = (tile.start + tl.arange(0, BLOCK)).to(tl.int64), tiles.place_of_rows(tile)
        slot, present = tiles.slots_of(tile, slot_of_row)
        gate, linear = _load_preact(preact, row, present, across, ACROSS, ACTIVATION)
        grad = _load(grad_weighted, row * ACROSS + across, present, 1)
        weight = tl.load(weights + slot, present, other=0.0).to(tl.float32)[:, None]

        value, along_gate, along_linear = activate(gate, linear, ACTIVATION)
        tl.store(shares + row * ACROSS + across, tl.sum(grad * value, 1), present)
        e4m3.store_columns(weighted, weighted_scales, place * ACROSS + across, value * weight)

        blocks = grad * weight * along_gate, grad * weight * along_linear
        if ACTIVATION.interleaved:
            blocks = halves(tl.join(blocks[0], blocks[1]).reshape(BLOCK, 2 * BLOCK))
        for part in tl.static_range(PARTS):
            column = 2 * across + part if ACTIVATION.interleaved else part * ACROSS + across
            square = place * PARTS * ACROSS + column
            e4m3.store_rows(rows, row_scales, square, blocks[part])
            e4m3.store_columns(columns, column_scales, square, blocks[part])
            if unquantized is not None:
                at = (row * PARTS * ACROSS + column)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
                store(unquantized + at, blocks[part], present[:, None])


@triton.jit
def _load_preact(
    preact: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    across: tl.tensor,
    ACROSS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gate and linear columns behind one square of the activation."""
    if not ACTIVATION.gated:
        gate = _load(preact, row * ACROSS + across, present, 1)
        linear = gate
    elif ACTIVATION.interleaved:
        both = _load(preact, 2 * (row * ACROSS + across), present, 2)
        gate, linear = both.reshape(BLOCK, BLOCK, 2).split()
    else:
        gate = _load(preact, 2 * row * ACROSS + across, present, 1)
        linear = _load(preact, (2 * row + 1) * ACROSS + across, present, 1)
    return gate, linear


@triton.jit
def _load(
    source: tl.tensor, first: tl.tensor, present: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tensor:
    """For each row, BLOCKS blocks of 128 values from its `first` on."""
    at = first[:, None] * BLOCK + tl.arange(0, BLOCKS * BLOCK)[None, :]
    return tl.load(source + at, present[:, None], other=0.0).to(tl.float32)
