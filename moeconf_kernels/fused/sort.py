"""A stable counting sort of slots by expert, without atomics."""

import torch
import triton
import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import Routing, empty_routing
from moeconf_kernels.fused.tiling import ceil_div

CHUNK = tl.constexpr(128)
"""Slots that one program counts and places."""
SLICE = tl.constexpr(32)
"""Experts that one program counts."""


def sort_slots(expert_ids: torch.Tensor, experts: int) -> Routing:
    ids, slots = expert_ids.contiguous(), expert_ids.numel()
    chunks = ceil_div(slots, CHUNK.value)
    routing = empty_routing(ids, experts)
    if slots == 0:
        routing.offsets.zero_()
    else:
        below = routing.offsets.new_empty(experts + 2, chunks)
        shift = torch.empty_like(below)
        slices = ceil_div(experts + 2, SLICE.value)
        launch(_count, chunks, slices)(ids, below, slots, experts, num_warps=1)
        launch(_scan, experts + 1)(below, shift, routing.offsets, chunks, BLOCK=1024)
        launch(_place, chunks)(ids, shift, routing.slot_of_row, routing.row_of_slot, slots, experts)
    schedule.fill(routing)
    return routing


@triton.jit
def _load_ids(
    ids: tl.tensor, slot: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Ids out of range become EXPERTS, and slots past the end EXPERTS + 1."""
    raw = tl.load(ids + slot, slot < slots, other=0).to(tl.int64)
    known = tl.where((raw >= 0) & (raw < EXPERTS), raw, EXPERTS).to(tl.int32)
    return tl.where(slot < slots, known, EXPERTS + 1)


@triton.jit(do_not_specialize=["slots"])
def _count(ids: tl.tensor, below: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr) -> None:
    """below[e, chunk]: the chunk's slots whose expert comes before e."""
    chunk = tl.program_id(0)
    expert = tl.program_id(1) * SLICE + tl.arange(0, SLICE)
    chosen = _load_ids(ids, chunk * CHUNK + tl.arange(0, CHUNK), slots, EXPERTS)
    count = _count_smaller(chosen, expert)
    tl.store(below + expert.to(tl.int64) * tl.num_programs(0) + chunk, count, expert < EXPERTS + 2)


@triton.jit
def _count_smaller(values: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    # Bounds run along the last axis, so that each stays in one thread and its sum needs no other.
    return tl.sum((values[:, None] < bounds[None, :]).to(tl.int32), axis=0)


@triton.jit(do_not_specialize=["chunks"])
def _scan(
    below: tl.tensor, shift: tl.tensor, offsets: tl.tensor, chunks: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """shift[e, chunk]: for a slot of expert e, its row less its place in the sorted chunk."""
    expert = tl.program_id(0)
    below += expert.to(tl.int64) * chunks
    shift += expert.to(tl.int64) * chunks
    row, start = 0, 0
    while start < chunks:
        chunk = start + tl.arange(0, BLOCK)
        row += tl.sum(tl.load(below + chunk, chunk < chunks, other=0))
        start += BLOCK
    tl.store(offsets + expert, row)
    start = 0
    while start < chunks:
        chunk = start + tl.arange(0, BLOCK)
        first = tl.load(below + chunk, chunk < chunks, other=0)
        end = tl.load(below + chunks + chunk, chunk < chunks, other=0)
        tl.store(shift + chunk, row + tl.cumsum(end - first, 0) - end, chunk < chunks)
        row += tl.sum(end - first)
        start += BLOCK


@triton.jit(do_not_specialize=["slots"])
def _place(
    ids: tl.tensor,
    shift: tl.tensor,
    slot_of_row: tl.tensor,
    row_of_slot: tl.tensor,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    slot = chunk * CHUNK + tl.arange(0, CHUNK)
    expert = _load_ids(ids, slot, slots, EXPERTS)
    row = tl.load(shift + expert.to(tl.int64) * tl.num_programs(0) + chunk, slot < slots)
    key = expert * CHUNK + tl.arange(0, CHUNK)
    row += _count_smaller(key, key)
    tl.store(slot_of_row + row, slot, slot < slots)
    tl.store(row_of_slot + slot, tl.where(expert < EXPERTS, row, -1), slot < slots)
