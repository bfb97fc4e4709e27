"""Tables of work, built on the device, and how persistent programs share them out.

An entry is an expert, a first row, a row count, and the number of entries.
"""

import torch
import triton
import triton.language as tl

from moeconf_kernels.fused.hopper.blocks import TILE_ROWS
from moeconf_kernels.fused.routing import Routing
from moeconf_kernels.fused.tiling import expert_spans, find_row_tile


def row_tiles(routing: Routing) -> torch.Tensor:
    table = routing.offsets.new_empty(routing.most_tiles(TILE_ROWS.value), 4)
    _list_row_tiles[(len(table),)](routing.offsets, table, routing.experts, num_warps=1)
    return table


def experts_by_size(routing: Routing) -> torch.Tensor:
    """The busiest first, so that the short tiles at the end even out the programs' loads."""
    table = routing.offsets.new_empty(routing.experts, 4)
    _rank_experts[(len(table),)](routing.offsets, table, routing.experts, num_warps=1)
    return table


@triton.jit
def read_entry(table: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = table + 4 * index
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def count_entries(table: tl.tensor) -> tl.tensor:
    return tl.load(table + 3)


@triton.jit
def my_tile(turn: tl.tensor) -> tl.tensor:
    """Programs take tiles back and forth, so that none always gets the longest of a round."""
    programs, me = tl.num_programs(0), tl.program_id(0)
    return turn * programs + tl.where(turn % 2 == 0, me, programs - 1 - me)


@triton.jit
def my_turns(tiles: tl.tensor) -> tl.tensor:
    rounds = tiles // tl.num_programs(0)
    return rounds + (my_tile(rounds) < tiles).to(tl.int32)


@triton.jit
def _write_entry(table: tl.tensor, index: tl.tensor, entry: tl.tuple) -> None:
    for field in tl.static_range(4):
        tl.store(table + 4 * index + field, entry[field])


@triton.jit
def _list_row_tiles(offsets: tl.tensor, table: tl.tensor, EXPERTS: tl.constexpr) -> None:
    index = tl.program_id(0)
    _write_entry(table, index, find_row_tile(offsets, index, EXPERTS, TILE_ROWS))


@triton.jit
def _rank_experts(offsets: tl.tensor, table: tl.tensor, EXPERTS: tl.constexpr) -> None:
    me = tl.program_id(0)
    start = tl.load(offsets + me)
    count = tl.load(offsets + me + 1) - start
    others, _, counts = expert_spans(offsets, EXPERTS)
    ahead = (counts > count) | ((counts == count) & (others < me))
    _write_entry(table, tl.sum(ahead.to(tl.int32)), (me, start, count, tl.num_programs(0)))
