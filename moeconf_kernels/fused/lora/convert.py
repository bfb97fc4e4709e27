"""Copying factors to another dtype, rank and order in memory, or summing them over the experts."""

from typing import NamedTuple

import triton
import triton.language as tl

from moeconf_kernels.fused.interpreter import store
from moeconf_kernels.fused.lora import SMALLEST_RANK

TILE_RANKS = tl.constexpr(SMALLEST_RANK)


class Job(NamedTuple):
    """What is fixed when the kernel is compiled. Both sides are seen as [experts, rank, size]."""

    first_program: int
    programs: int
    size: int
    source_experts: int
    source_rank: int
    source_by_expert: int
    source_by_rank: int
    source_by_size: int
    target_experts: int
    """As many as the source has, or 1 for their sum."""
    target_rank: int
    """Ranks that the source lacks become zeros."""
    target_by_expert: int
    target_by_rank: int
    target_by_size: int
    tile_experts: int
    tile_size: int


@triton.jit
def convert(
    source0: tl.tensor,
    target0: tl.tensor,
    source1: tl.tensor,
    target1: tl.tensor,
    source2: tl.tensor,
    target2: tl.tensor,
    source3: tl.tensor,
    target3: tl.tensor,
    JOB0: tl.constexpr,
    JOB1: tl.constexpr,
    JOB2: tl.constexpr,
    JOB3: tl.constexpr,
) -> None:
    _take_part(source0, target0, JOB0)
    _take_part(source1, target1, JOB1)
    _take_part(source2, target2, JOB2)
    _take_part(source3, target3, JOB3)


@triton.jit
def _take_part(source: tl.tensor, target: tl.tensor, JOB: tl.constexpr) -> None:
    if source is not None:
        index = tl.program_id(0) - JOB.first_program
        if (index >= 0) & (index < JOB.programs):
            _convert_tile(source, target, index, JOB)


@triton.jit
def _convert_tile(
    source: tl.tensor, target: tl.tensor, index: tl.tensor, JOB: tl.constexpr
) -> None:
    EXPERT_TILES: tl.constexpr = (JOB.target_experts + JOB.tile_experts - 1) // JOB.tile_experts
    RANK_TILES: tl.constexpr = (JOB.target_rank + TILE_RANKS - 1) // TILE_RANKS
    first_expert = index % EXPERT_TILES * JOB.tile_experts
    first_rank = index // EXPERT_TILES % RANK_TILES * TILE_RANKS
    first_place = index // (EXPERT_TILES * RANK_TILES) * JOB.tile_size
    expert = (first_expert + tl.arange(0, JOB.tile_experts)).to(tl.int64)[:, None, None]
    rank = (first_rank + tl.arange(0, TILE_RANKS)).to(tl.int64)[None, :, None]
    place = (first_place + tl.arange(0, JOB.tile_size)).to(tl.int64)[None, None, :]

    sources = source + rank * JOB.source_by_rank + place * JOB.source_by_size
    targets = target + rank * JOB.target_by_rank + place * JOB.target_by_size
    readable = (rank < JOB.source_rank) & (place < JOB.size)
    writable = (rank < JOB.target_rank) & (place < JOB.size)
    if JOB.target_experts == JOB.source_experts:
        exists = expert < JOB.source_experts
        values = tl.load(sources + expert * JOB.source_by_expert, readable & exists, other=0.0)
        store(targets + expert * JOB.target_by_expert, values.to(tl.float32), writable & exists)
    else:
        total = tl.full((JOB.tile_experts, TILE_RANKS, JOB.tile_size), 0, tl.float32)
        for done in range(0, JOB.source_experts, JOB.tile_experts):
            mask = readable & (done + expert < JOB.source_experts)
            total += tl.load(sources + (done + expert) * JOB.source_by_expert, mask, other=0.0)
        store(targets, tl.sum(total, 0)[None, :, :], writable)
