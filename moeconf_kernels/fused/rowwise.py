"""The kernels that only move memory, with their launchers."""

import functools

import torch
import triton
import triton.language as tl

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.interpreter import INTERPRETED, store
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import Routing
from moeconf_kernels.fused.tiling import ceil_div


def combine(rows: torch.Tensor, routing: Routing, weights: torch.Tensor | None) -> torch.Tensor:
    """Sum each token's rows in slot order, so that the result repeats bit for bit."""
    (tokens, top_k), width = routing.row_of_slot.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    block_tokens, block_width = _block(width)
    launch(_combine, ceil_div(tokens, block_tokens) * ceil_div(width, block_width))(
        rows, weights, routing.row_of_slot, out, tokens, top_k, width, block_tokens, block_width
    )
    return out


def activation_gradient(
    unweighted: torch.Tensor,
    hidden: torch.Tensor,
    weights: torch.Tensor,
    routing: Routing,
    activation: Activation | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Finish `steps.hidden_gradient` from the plain product, whose memory it takes over."""
    rows, width = unweighted.shape
    block_rows, block_width = _block(width)
    blocks = ceil_div(width, block_width)
    grad_hidden = torch.empty_like(hidden)
    shares = hidden.new_empty(rows, blocks, dtype=torch.float32)
    launch(_activation_gradient, ceil_div(rows, block_rows), blocks)(
        unweighted,
        hidden,
        weights,
        routing.slot_of_row,
        routing.offsets,
        grad_hidden,
        shares,
        EXPERTS=routing.experts,
        WIDTH=width,
        ACTIVATION_KEY=activation and activation.key,
        ROWS=block_rows,
        COLUMNS=block_width,
    )
    return grad_hidden, unweighted, shares


def sum_shares(shares: torch.Tensor, routing: Routing, dtype: torch.dtype) -> torch.Tensor:
    """[tokens, top_k]: the sum of each slot's row of `shares`, or zero where it has no expert."""
    out, block = shares.new_empty(routing.row_of_slot.shape, dtype=dtype), 128
    launch(_sum_shares, ceil_div(routing.rows, block))(
        shares, routing.row_of_slot, out, routing.rows, shares.shape[1], block
    )
    return out


def clear_unrouted(rows: torch.Tensor, routing: Routing) -> None:
    """Zero the rows that have no expert, which no product writes."""
    block = 4096
    programs = min(ceil_div(rows.numel(), block), 1 if INTERPRETED else 512)
    launch(_clear_unrouted, programs)(
        rows, routing.offsets, rows.shape[0], routing.experts, rows.shape[1], block
    )


@functools.cache
def _block(width: int) -> tuple[int, int]:
    """Rows and columns of a block: as wide as leaves little of the last one empty."""
    columns = min(triton.next_power_of_2(width), 1024)
    while columns > 128 and -width % columns > width // 8:
        columns //= 2
    return min(2048 // columns, 64), columns


@triton.jit(do_not_specialize=["tokens"])
def _combine(
    rows: tl.tensor,
    weights: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = (WIDTH + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // blocks * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for k in tl.range(TOP_K, loop_unroll_factor=8):
        row = tl.load(row_of_slot + token * TOP_K + k, token < tokens, other=-1).to(tl.int64)
        term = tl.load(rows + row * WIDTH + column, (row >= 0) & (column < WIDTH), other=0.0)
        term = term.to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + token * TOP_K + k, row >= 0, other=0.0).to(tl.float32)
        total += term
    store(out + token.to(tl.int64) * WIDTH + column, total, (token < tokens) & (column < WIDTH))


@triton.jit
def _activation_gradient(
    unweighted: tl.tensor,
    hidden: tl.tensor,
    weights: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    grad_hidden: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION_KEY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ACTIVATION: tl.constexpr = parse(ACTIVATION_KEY)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    routed = row < tl.load(offsets + EXPERTS)
    slot = tl.load(slot_of_row + row, routed, other=0)
    weight = tl.load(weights + slot, routed, other=0.0).to(tl.float32)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    start = row.to(tl.int64)[:, None] * WIDTH
    mask = routed[:, None] & (column < WIDTH)
    grad = tl.load(unweighted + start + column, mask, other=0.0).to(tl.float32)

    if ACTIVATION is None or not ACTIVATION.gated:
        value = tl.load(hidden + start + column, mask, other=0.0).to(tl.float32)
        slope = 1.0
        if ACTIVATION is not None:
            value, slope, _ = activate(value, value, ACTIVATION)
        store(grad_hidden + start + column, grad * weight * slope, mask)
    elif ACTIVATION.interleaved:
        pair = (tl.program_id(1) * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS))[None, :]
        pair_mask = routed[:, None] & (pair < 2 * WIDTH)
        both = tl.load(hidden + 2 * start + pair, pair_mask, other=0.0).to(tl.float32)
        gate, linear = tl.split(tl.reshape(both, (ROWS, COLUMNS, 2)))
        value, along_gate, along_linear = activate(gate, linear, ACTIVATION)
        both = tl.join(grad * weight * along_gate, grad * weight * along_linear)
        store(grad_hidden + 2 * start + pair, tl.reshape(both, (ROWS, 2 * COLUMNS)), pair_mask)
    else:
        at = 2 * start + column
        gate = tl.load(hidden + at, mask, other=0.0).to(tl.float32)
        linear = tl.load(hidden + at + WIDTH, mask, other=0.0).to(tl.float32)
        value, along_gate, along_linear = activate(gate, linear, ACTIVATION)
        store(grad_hidden + at, grad * weight * along_gate, mask)
        store(grad_hidden + at + WIDTH, grad * weight * along_linear, mask)

    store(unweighted + start + column, value * weight, mask)
    shares += row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(shares, tl.sum(grad * value, 1), routed)


@triton.jit(do_not_specialize=["slots"])
def _sum_shares(
    shares: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    SHARES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    row = tl.load(row_of_slot + slot, slot < slots, other=-1).to(tl.int64)[:, None]
    share = tl.arange(0, triton.next_power_of_2(SHARES))[None, :]
    terms = tl.load(shares + row * SHARES + share, (row >= 0) & (share < SHARES), other=0.0)
    store(out + slot, tl.sum(terms, 1), slot < slots)


@triton.jit(do_not_specialize=["count"])
def _clear_unrouted(
    rows: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    end = count.to(tl.int64) * WIDTH
    start = tl.load(offsets + EXPERTS).to(tl.int64) * WIDTH + tl.program_id(0) * BLOCK
    while start < end:
        at = start + tl.arange(0, BLOCK)
        tl.store(rows + at, tl.zeros((BLOCK,), tl.float32), at < end)
        start += tl.num_programs(0) * BLOCK
