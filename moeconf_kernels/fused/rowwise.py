"""The kernels that only move memory, with their launchers."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeconf_kernels.fused import tma
from moeconf_kernels.fused.interpreter import INTERPRETED, store
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import AnyRouting, SortedRows
from moeconf_kernels.fused.tiling import ceil_div


def dense(rows: Tensor) -> Tensor:
    """Contiguous, and at an address that TMA can use."""
    rows = rows.contiguous()
    return rows.clone() if rows.data_ptr() % tma.ALIGNMENT else rows


def by_row(weights: Tensor, routing: AnyRouting) -> Tensor:
    """The routing weights as one column, in the order of the rows."""
    column = weights.view(-1, 1)
    return column if routing.slot_of_row is None else column[routing.slot_of_row]


def to_tokens(rows: Tensor, routing: AnyRouting, weights: Tensor | None) -> Tensor:
    """Sum each token's rows in slot order, so that the result repeats bit for bit.

    Rows that arrived sorted are their own tokens, and take no `weights` here.
    """
    if isinstance(routing, SortedRows):
        assert weights is None
        if not routing.all_routed:
            clear_unrouted(rows, routing)
        return rows
    (tokens, top_k), width = routing.row_of_slot.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    block = _block(width)
    programs = ceil_div(tokens, block[0]) * ceil_div(width, block[1])
    arguments = rows, weights, routing.row_of_slot, out, tokens
    launch(_combine, programs, arguments, (top_k, width, *block))
    return out


def sum_shares(shares: Tensor, routing: AnyRouting, dtype: torch.dtype) -> Tensor:
    """For each slot, the sum of its row of `shares`, or zero where it has no expert."""
    if isinstance(routing, SortedRows):
        return to_tokens(shares, routing, None).sum(1).to(dtype)
    out, (slots, count) = torch.empty_like(routing.row_of_slot, dtype=dtype), shares.shape
    arguments, block = (shares, routing.row_of_slot, out, slots), 128
    launch(_sum_shares, ceil_div(slots, block), arguments, (count, block))
    return out


def clear_unrouted(rows: Tensor, routing: AnyRouting) -> None:
    """Zero the rows that have no expert, which no GEMM writes."""
    (count, width), block = rows.shape, 4096
    programs = min(ceil_div(rows.numel(), block), 1 if INTERPRETED else 512)
    arguments = rows, routing.offsets, count
    launch(_clear_unrouted, programs, arguments, (routing.experts, width, block))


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
