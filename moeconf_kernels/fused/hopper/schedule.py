"""Tables of tiles, built on the device, and how persistent programs share them out.

A table's first entry holds the number of the others.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from moeconf_kernels.fused.hopper.blocks import TILE_ROWS
from moeconf_kernels.fused.routing import Routing
from moeconf_kernels.fused.tiling import ceil_div, expert_spans, find_expert, visit

LARGEST_GROUP = tl.constexpr(20)
"""Row tiles of one expert that run side by side, so that its weight is read once for all."""
FIELDS = tl.constexpr(4)
_AT_ONCE = tl.constexpr(64)


class Tile(NamedTuple):
    expert: tl.tensor
    start: tl.tensor
    """Its first row."""
    count: tl.tensor
    place: tl.tensor
    """Its number among the column tiles, or among the tiles of the expert's gradient."""


def row_tiles(routing: Routing, across: int) -> torch.Tensor:
    most = routing.most_tiles(TILE_ROWS.value)
    table = routing.offsets.new_empty(1 + most * across, FIELDS.value)
    _list_row_tiles[(most,)](routing.offsets, table, routing.experts, across, num_warps=1)
    return table


def gradient_tiles(routing: Routing, down: int, across: int) -> torch.Tensor:
    """The busiest expert first, so that the short tiles at the end even out the programs' loads."""
    experts = routing.experts
    table = routing.offsets.new_empty(1 + experts * down * across, FIELDS.value)
    grid = experts, ceil_div(down * across, _AT_ONCE.value)
    _list_gradient_tiles[grid](routing.offsets, table, experts, down, across, num_warps=1)
    return table


@triton.jit
def my_turns(table: tl.tensor) -> tl.tensor:
    tiles = tl.load(table)
    rounds = tiles // tl.num_programs(0)
    return rounds + (_my_index(rounds) < tiles).to(tl.int32)


@triton.jit
def my_tile(table: tl.tensor, turn: tl.tensor, turns: tl.tensor) -> Tile:
    """Past the last turn it has no rows, so that callers can fetch a turn ahead."""
    entry, due = table + FIELDS * (1 + _my_index(turn)), turn < turns
    return Tile(
        tl.load(entry, due, other=0),
        tl.load(entry + 1, due, other=0),
        tl.load(entry + 2, due, other=0),
        tl.load(entry + 3, due, other=0),
    )


@triton.jit
def _my_index(turn: tl.tensor) -> tl.tensor:
    """Programs take tiles back and forth, so that none always gets the longest of a round."""
    programs, me = tl.num_programs(0), tl.program_id(0)
    return turn * programs + tl.where(turn % 2 == 0, me, programs - 1 - me)


@triton.jit
def _write(table: tl.tensor, index: tl.tensor, tile: Tile, mask: tl.tensor) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(table + FIELDS * (1 + index) + field, tile[field], mask)


@triton.jit
def _list_row_tiles(
    offsets: tl.tensor, table: tl.tensor, EXPERTS: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    me = tl.program_id(0)
    expert, start, count, within, total = find_expert(offsets, me, EXPERTS, TILE_ROWS)
    tl.store(table, total * ACROSS, me == 0)
    if count == 0:
        return
    tiles = tl.cdiv(count, TILE_ROWS)
    usual = tl.cdiv(tiles, tl.cdiv(tiles, LARGEST_GROUP))
    above = within % usual
    height = tl.minimum(usual, tiles - within + above)
    column = tl.arange(0, triton.next_power_of_2(ACROSS))
    rows = tl.minimum(count - within * TILE_ROWS, TILE_ROWS)
    tile = Tile(expert, start + within * TILE_ROWS, rows, column)
    _write(table, (me - above) * ACROSS + column * height + above, tile, column < ACROSS)


@triton.jit
def _list_gradient_tiles(
    offsets: tl.tensor,
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    me = tl.program_id(0)
    tl.store(table, EXPERTS * DOWN * ACROSS, (me == 0) & (tl.program_id(1) == 0))
    start = tl.load(offsets + me)
    count = tl.load(offsets + me + 1) - start
    others, _, counts = expert_spans(offsets, EXPERTS)
    rank = tl.sum(((counts > count) | ((counts == count) & (others < me))).to(tl.int32))
    index = tl.program_id(1) * _AT_ONCE + tl.arange(0, _AT_ONCE)
    down, across = visit(tl.minimum(index, DOWN * ACROSS - 1), DOWN, ACROSS)
    tile = Tile(me, start, count, down * ACROSS + across)
    _write(table, rank * DOWN * ACROSS + index, tile, index < DOWN * ACROSS)
