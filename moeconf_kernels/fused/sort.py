"""A stable counting sort of slots by expert, without atomics."""

import torch
import triton
import triton.language as tl

from moeconf_kernels.fused.routing import Routing, empty_routing

CHUNK = tl.constexpr(256)
"""Slots that one program counts and places."""
SLICE = tl.constexpr(32)


def sort_slots(expert_ids: torch.Tensor, experts: int) -> Routing:
    ids, slots = expert_ids.contiguous(), expert_ids.numel()
    chunks = triton.cdiv(slots, CHUNK.value)
    routing = empty_routing(ids, experts)
    if slots == 0:
        routing.offsets.zero_()
        return routing
    below, first_row = (routing.offsets.new_empty(experts + 2, chunks) for _ in range(2))
    _count[(chunks, triton.cdiv(experts + 2, SLICE.value))](ids, below, slots, experts)
    _scan[(experts + 1,)](below, first_row, routing.offsets, chunks, BLOCK=512)
    _place[(chunks,)](ids, first_row, routing.slot_of_row, routing.row_of_slot, slots, experts)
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
    count = tl.sum((chosen[None, :] < expert[:, None]).to(tl.int32), axis=1)
    tl.store(below + expert.to(tl.int64) * tl.num_programs(0) + chunk, count, expert < EXPERTS + 2)


@triton.jit(do_not_specialize=["chunks"])
def _scan(
    below: tl.tensor,
    first_row: tl.tensor,
    offsets: tl.tensor,
    chunks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """first_row[e, chunk]: where the chunk's slots for expert e start."""
    expert = tl.program_id(0)
    below += expert.to(tl.int64) * chunks
    first_row += expert.to(tl.int64) * chunks
    row, start = 0, 0
    while start < chunks:
        chunk = start + tl.arange(0, BLOCK)
        row += tl.sum(tl.load(below + chunk, chunk < chunks, other=0))
        start += BLOCK
    tl.store(offsets + expert, row)
    start = 0
    while start < chunks:
        chunk = start + tl.arange(0, BLOCK)
        count = tl.load(below + chunks + chunk, chunk < chunks, other=0)
        count -= tl.load(below + chunk, chunk < chunks, other=0)
        tl.store(first_row + chunk, row + tl.cumsum(count, 0) - count, chunk < chunks)
        row += tl.sum(count)
        start += BLOCK


@triton.jit(do_not_specialize=["slots"])
def _place(
    ids: tl.tensor,
    first_row: tl.tensor,
    slot_of_row: tl.tensor,
    row_of_slot: tl.tensor,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    slot = chunk * CHUNK + tl.arange(0, CHUNK)
    expert = _load_ids(ids, slot, slots, EXPERTS)
    row = tl.load(first_row + expert.to(tl.int64) * tl.num_programs(0) + chunk, slot < slots)
    for start in range(0, CHUNK, SLICE):
        other = chunk * CHUNK + start + tl.arange(0, SLICE)
        same = _load_ids(ids, other, slots, EXPERTS)[:, None] == expert[None, :]
        row += tl.sum((same & (other[:, None] < slot[None, :])).to(tl.int32), axis=0)
    tl.store(slot_of_row + row, slot, slot < slots)
    tl.store(row_of_slot + slot, tl.where(expert < EXPERTS, row, -1), slot < slots)
