"""The activation and its gradient. Both quantize what they compute, and write nothing wider."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.blockwise import scales_are_powers_of_two
from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.fp8 import strips
from moeconf_kernels.fused.fp8.e4m3 import BLOCK
from moeconf_kernels.fused.fp8.operands import Squares, empty_squares
from moeconf_kernels.fused.fp8.quantize import parts
from moeconf_kernels.fused.fp8.strips import Cut, Strip
from moeconf_kernels.fused.interpreter import store
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import AnyRouting
from moeconf_kernels.fused.tiling import halves

_LINES = 32
_REGISTERS = 128
"""Of a thread in the backward pass, so that a multiprocessor holds four programs."""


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
    out = empty_squares(routing, width)
    cut = Cut(
        routing.experts,
        width,
        _LINES,
        plain=True,
        transposed=False,
        powers_of_two=scales_are_powers_of_two(),
    )
    arguments = preact, weights, routing.slot_of_row, routing.schedule, *out
    launch(_activate, strips.programs(routing, cut), arguments, (cut, activation.key))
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
    cut = Cut(
        routing.experts,
        width,
        _LINES,
        plain=True,
        transposed=for_w1 or for_w2,
        powers_of_two=scales_are_powers_of_two(),
    )
    out = GradPreact(
        empty_squares(routing, preact.shape[1]) if for_x else None,
        empty_squares(routing, preact.shape[1]) if for_w1 else None,
        torch.empty_like(preact) if for_b1 else None,
    )
    weighted = empty_squares(routing, width) if for_w2 else None
    shares = grad.new_empty((rows, width // BLOCK.value), dtype=torch.float32)
    inputs = grad, preact, weights, routing.slot_of_row, routing.schedule
    outputs = *parts(out.for_x), *parts(out.for_weight), out.for_bias, *parts(weighted), shares
    programs, constants = strips.programs(routing, cut), (cut, activation.key)
    launch(_differentiate, programs, inputs + outputs, constants, maxnreg=_REGISTERS)
    return out, weighted, shares


@triton.jit
def _activate(
    preact: tl.tensor,
    weights: tl.tensor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    CUT: tl.constexpr,
    ACTIVATION_KEY: tl.constexpr,
) -> None:
    ACTIVATION: tl.constexpr = parse(ACTIVATION_KEY)
    tile = strips.my_tile(table, CUT)
    if strips.is_mine(tile, CUT, TRANSPOSED=False):
        strip = strips.my_strip(tile, slot_of_row, CUT, TRANSPOSED=False)
        gate, linear = _load_preact(preact, strip, BLOCK, CUT.width, ACTIVATION)
        weight = tl.load(weights + strip.slot, strip.present, other=0.0).to(tl.float32)[:, None]
        weighted = activate(gate, linear, ACTIVATION)[0] * weight
        strips.store(
            (values, scales), strip, strip.left, weighted, CUT.width, TRANSPOSED=False, CUT=CUT
        )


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
    CUT: tl.constexpr,
    ACTIVATION_KEY: tl.constexpr,
) -> None:
    ACTIVATION: tl.constexpr = parse(ACTIVATION_KEY)
    PARTS: tl.constexpr = 2 if ACTIVATION.gated else 1
    tile = strips.my_tile(table, CUT)
    for TRANSPOSED in tl.static_range(1 + CUT.transposed):
        if strips.is_mine(tile, CUT, TRANSPOSED):
            strip = strips.my_strip(tile, slot_of_row, CUT, TRANSPOSED)
            starts = grad_weighted + strip.row * CUT.width + strip.left
            grad = strips.load(starts, strip, CUT.lines if TRANSPOSED else BLOCK)
            gate, linear = _load_preact(preact, strip, grad.shape[1], CUT.width, ACTIVATION)
            weight = tl.load(weights + strip.slot, strip.present, other=0.0).to(tl.float32)[:, None]

            value, along_gate, along_linear = activate(gate, linear, ACTIVATION)
            if TRANSPOSED:
                out = weighted, weighted_scales
                strips.store(out, strip, strip.left, value * weight, CUT.width, TRANSPOSED, CUT)
            else:
                share = shares + strip.row * (CUT.width // BLOCK) + tile.across
                tl.store(share, tl.sum(grad * value, 1), strip.present)

            blocks = grad * weight * along_gate, grad * weight * along_linear
            left, apart = strip.left, CUT.width
            if ACTIVATION.interleaved:
                blocks = halves(tl.interleave(blocks[0], blocks[1]))
                left, apart = 2 * left, grad.shape[1]
            out = (columns, column_scales) if TRANSPOSED else (rows, row_scales)
            for part in tl.static_range(PARTS):
                strips.store(out, strip, left, blocks[part], PARTS * CUT.width, TRANSPOSED, CUT)
                if unquantized is not None and not TRANSPOSED:
                    first = strip.row[:, None] * PARTS * CUT.width + left
                    at = first + tl.arange(0, BLOCK)[None, :]
                    store(unquantized + at, blocks[part], strip.present[:, None])
                left += apart


@triton.jit
def _load_preact(
    preact: tl.tensor,
    strip: Strip,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gate and linear columns behind a strip of the activation."""
    if not ACTIVATION.gated:
        gate = strips.load(preact + strip.row * WIDTH + strip.left, strip, COLUMNS)
        linear = gate
    elif ACTIVATION.interleaved:
        both = strips.load(preact + 2 * (strip.row * WIDTH + strip.left), strip, 2 * COLUMNS)
        gate, linear = both.reshape(both.shape[0], COLUMNS, 2).split()
    else:
        starts = preact + 2 * strip.row * WIDTH + strip.left
        gate = strips.load(starts, strip, COLUMNS)
        linear = strips.load(starts + WIDTH, strip, COLUMNS)
    return gate, linear
