"""A stable counting sort of slots by expert, without atomics."""

import torch
import triton
import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import Routing, SortedRows, empty_routing, schedule_shape
from moeconf_kernels.fused.scattered import upload
from moeconf_kernels.fused.tiling import ceil_div, expert_spans

CHUNK = tl.constexpr(128)
"""Slots that one program counts and places."""
SLICE = tl.constexpr(32)
"""Experts that one program counts."""


def sort_slots(expert_ids: torch.Tensor, experts: int) -> Routing:
    ids, slots = expert_ids.contiguous(), expert_ids.numel()
    chunks = ceil_div(slots, CHUNK.value)
    routing = empty_routing(ids, experts)
    offsets, slot_of_row, row_of_slot, table = routing
    counts = offsets.new_empty(2, experts + 2, max(chunks, 1))
    slices = ceil_div(experts + 2, SLICE.value)
    launch(_count, (chunks, slices), (ids, counts, slots), (experts,), num_warps=1)
    launch(_scan, experts + 1, (counts, offsets, chunks), (experts, 1024))
    arguments = ids, counts, offsets, slot_of_row, row_of_slot, table, slots, table.shape[0]
    launch(_place_and_schedule, chunks + experts + 1, arguments, (experts,))
    return routing


def schedule_sorted(counts: torch.Tensor, rows: int, device: torch.device) -> SortedRows:
    """`counts` holds each expert's rows. Any rows after theirs have no expert.

    Counts on the host are checked. Those on a GPU are not read back, but cut off at `rows`.
    """
    experts, all_routed = counts.numel(), False
    if counts.is_cpu:
        each = counts.tolist()
        if min(each) < 0 or sum(each) > rows:
            raise ValueError(f"there are {rows} rows, but the experts' counts are {each}")
        all_routed = sum(each) == rows
    offsets = torch.empty(experts + 1, dtype=torch.int32, device=device)
    table = offsets.new_empty(schedule_shape(rows, experts))
    arguments = upload(counts.contiguous(), device), offsets, table, rows, table.shape[0]
    launch(_schedule_sorted, experts + 1, arguments, (experts,))
    return SortedRows(offsets, table, experts, rows, all_routed)


@triton.jit
def _load_ids(
    ids: tl.tensor, slot: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Ids out of range become EXPERTS, and slots past the end EXPERTS + 1."""
    raw = tl.load(ids + slot, slot < slots, other=0).to(tl.int64)
    known = tl.where((raw >= 0) & (raw < EXPERTS), raw, EXPERTS).to(tl.int32)
    return tl.where(slot < slots, known, EXPERTS + 1)


@triton.jit(do_not_specialize=["slots"])
def _count(ids: tl.tensor, counts: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr) -> None:
    """counts[0, e, chunk]: the chunk's slots whose expert comes before e."""
    chunk = tl.program_id(0)
    expert = tl.program_id(1) * SLICE + tl.arange(0, SLICE)
    chosen = _load_ids(ids, chunk * CHUNK + tl.arange(0, CHUNK), slots, EXPERTS)
    count = _count_smaller(chosen, expert)
    tl.store(counts + expert.to(tl.int64) * tl.num_programs(0) + chunk, count, expert < EXPERTS + 2)


@triton.jit
def _count_smaller(values: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    # Bounds run along the last axis, so that each stays in one thread and its sum needs no other.
    return tl.sum((values[:, None] < bounds[None, :]).to(tl.int32), axis=0)


@triton.jit(do_not_specialize=["chunks"])
def _scan(
    counts: tl.tensor,
    offsets: tl.tensor,
    chunks: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """counts[1, e, chunk]: for a slot of expert e, its row less its place in the sorted chunk."""
    expert = tl.program_id(0)
    below = counts + expert.to(tl.int64) * chunks
    shift = below + (EXPERTS + 2) * chunks.to(tl.int64)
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


@triton.jit(do_not_specialize=["slots", "entries"])
def _place_and_schedule(
    ids: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    slot_of_row: tl.tensor,
    row_of_slot: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    entries: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    """Two jobs in one launch, which spares the host one: a program for each chunk places its slots,
    and the others fill the schedule."""
    chunk, chunks = tl.program_id(0), tl.cdiv(slots, CHUNK)
    if chunk < chunks:
        slot = chunk * CHUNK + tl.arange(0, CHUNK)
        expert = _load_ids(ids, slot, slots, EXPERTS)
        row = tl.load(counts + (EXPERTS + 2 + expert).to(tl.int64) * chunks + chunk, slot < slots)
        key = expert * CHUNK + tl.arange(0, CHUNK)
        row += _count_smaller(key, key)
        tl.store(slot_of_row + row, slot, slot < slots)
        tl.store(row_of_slot + slot, tl.where(expert < EXPERTS, row, -1), slot < slots)
    else:
        schedule.fill(expert_spans(offsets, EXPERTS), table, entries, chunk - chunks, EXPERTS)


@triton.jit(do_not_specialize=["rows", "entries"])
def _schedule_sorted(
    counts: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    entries: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    me, expert = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    count = tl.maximum(tl.load(counts + expert, expert < EXPERTS, other=0).to(tl.int64), 0)
    end = tl.cumsum(count, 0)
    start = tl.minimum(end - count, rows).to(tl.int32)
    count = tl.minimum(end, rows).to(tl.int32) - start
    tl.store(offsets + me, tl.sum(tl.where(expert < me, count, 0)))
    schedule.fill((expert, start, count), table, entries, me, EXPERTS)
