"""Tables of work, built on the device, and how persistent programs share them out.

An entry is an expert, a first row, a row count, the first entry of its group, and the number of
entries.
"""

import torch
import triton
import triton.language as tl

from moeconf_kernels.fused.hopper.blocks import TILE_ROWS
from moeconf_kernels.fused.routing import Routing
from moeconf_kernels.fused.tiling import expert_spans, find_expert

FIELDS = tl.constexpr(5)
LARGEST_GROUP = tl.constexpr(20)


def row_tiles(routing: Routing) -> torch.Tensor:
    """One entry for each row tile, with the rows of its whole group.

    A group is up to LARGEST_GROUP tiles of one expert. They run side by side, so that the weight
    is read from memory once for all of them.
    """
    table = routing.offsets.new_empty(routing.most_tiles(TILE_ROWS.value), FIELDS.value)
    _list_row_tiles[(len(table),)](routing.offsets, table, routing.experts, num_warps=1)
    return table


def experts_by_size(routing: Routing) -> torch.Tensor:
    """The busiest first, so that the short tiles at the end even out the programs' loads."""
    table = routing.offsets.new_empty(routing.experts, FIELDS.value)
    _rank_experts[(len(table),)](routing.offsets, table, routing.experts, num_warps=1)
    return table


@triton.jit
def read_entry(table: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = table + FIELDS * index
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def count_entries(table: tl.tensor) -> tl.tensor:
    return tl.load(table + 4)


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
def find_tile(table: tl.tensor, turn: tl.tensor, column_tiles: int) -> tuple[tl.tensor, ...]:
    """The expert, first row, row count and column tile that `row_tiles` gives this turn."""
    index = my_tile(turn)
    expert, start, count = read_entry(table, index // column_tiles)
    within = index - tl.load(table + FIELDS * (index // column_tiles) + 3) * column_tiles
    height = (count + TILE_ROWS - 1) // TILE_ROWS
    above = within % height * TILE_ROWS
    return expert, start + above, tl.minimum(count - above, TILE_ROWS), within // height


@triton.jit
def _write_entry(table: tl.tensor, index: tl.tensor, entry: tl.tuple) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(table + FIELDS * index + field, entry[field])


@triton.jit
def _list_row_tiles(offsets: tl.tensor, table: tl.tensor, EXPERTS: tl.constexpr) -> None:
    index = tl.program_id(0)
    expert, start, count, within, entries = find_expert(offsets, index, EXPERTS, TILE_ROWS)
    tiles = tl.maximum(tl.cdiv(count, TILE_ROWS), 1)
    height = tl.cdiv(tiles, tl.cdiv(tiles, LARGEST_GROUP))
    above = within // height * height * TILE_ROWS
    rows = tl.minimum(count - above, height * TILE_ROWS)
    _write_entry(table, index, (expert, start + above, rows, index - within % height, entries))


@triton.jit
def _rank_experts(offsets: tl.tensor, table: tl.tensor, EXPERTS: tl.constexpr) -> None:
    me = tl.program_id(0)
    start = tl.load(offsets + me)
    count = tl.load(offsets + me + 1) - start
    others, _, counts = expert_spans(offsets, EXPERTS)
    ahead = (counts > count) | ((counts == count) & (others < me))
    rank = tl.sum(ahead.to(tl.int32))
    _write_entry(table, rank, (me, start, count, rank, tl.num_programs(0)))
