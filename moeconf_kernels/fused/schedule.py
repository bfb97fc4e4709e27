"""The work of the persistent kernels: listed once on the device, and shared out without atomics.

The list has an entry for each expert, the busiest first, and then one for each row tile. An entry
is an expert, a first row, a row count, and a number of row tiles.

- An expert's entry holds all its rows, and the number of all row tiles.
- A row tile's holds the rows of its group, and the number of tiles before that group. A group is
  some tiles of one expert. They run side by side, so that its weight is read once for them all.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moeconf_kernels.fused import routing
from moeconf_kernels.fused.tiling import visit

TILE_ROWS = tl.constexpr(routing.SCHEDULED_ROWS)
FIELDS = tl.constexpr(routing.SCHEDULE_FIELDS)
LARGEST_GROUP = tl.constexpr(20)
_AT_ONCE = tl.constexpr(32)


class Tile(NamedTuple):
    expert: tl.tensor
    start: tl.tensor
    """Its first row."""
    count: tl.tensor
    down: tl.tensor
    """Its place among the tiles of an expert's gradient; 0 for a tile of rows."""
    across: tl.tensor


@triton.jit
def fill(
    spans: tl.tuple,
    schedule: tl.tensor,
    entries: tl.tensor,
    me: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    """Write the entries of expert `me`. The one past the last lists the spare entries as empty.

    `spans` are as `tiling.expert_spans` gives them.
    """
    experts, starts, counts = spans
    start = tl.sum(tl.where(experts == me, starts, 0))
    count = tl.sum(tl.where(experts == me, counts, 0))
    tiles = tl.cdiv(counts, TILE_ROWS)
    rank = tl.sum(((counts > count) | ((counts == count) & (experts < me))).to(tl.int32))
    _write(schedule, rank, (me, start, count, tl.sum(tiles)), me < EXPERTS)

    before = tl.sum(tl.where(experts < me, tiles, 0))
    mine = tl.where(me < EXPERTS, tl.cdiv(count, TILE_ROWS), entries - EXPERTS - before)
    done = 0
    while done < mine:
        tile = done + tl.arange(0, _AT_ONCE)
        height = tl.cdiv(mine, tl.cdiv(mine, LARGEST_GROUP))
        above = tile // height * height
        rows = tl.minimum(tl.maximum(count - above * TILE_ROWS, 0), height * TILE_ROWS)
        entry = (me, start + above * TILE_ROWS, rows, before + above)
        _write(schedule, EXPERTS + before + tile, entry, tile < mine)
        done += _AT_ONCE


@triton.jit
def _write(schedule: tl.tensor, index: tl.tensor, entry: tl.tuple, mask: tl.tensor) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(schedule + FIELDS * index + field, entry[field], mask)


@triton.jit
def _read(schedule: tl.tensor, index: tl.tensor, due: tl.tensor) -> tuple[tl.tensor, ...]:
    entry = schedule + FIELDS * index
    return (
        tl.load(entry, due, other=0),
        tl.load(entry + 1, due, other=0),
        tl.load(entry + 2, due, other=0),
        tl.load(entry + 3, due, other=0),
    )


@triton.jit
def count_row_tiles(schedule: tl.tensor) -> tl.tensor:
    return tl.load(schedule + 3)


@triton.jit
def my_turns(tiles: tl.tensor) -> tl.tensor:
    rounds = tiles // tl.num_programs(0)
    return rounds + (_my_index(rounds) < tiles).to(tl.int32)


@triton.jit
def _my_index(turn: tl.tensor) -> tl.tensor:
    """Programs take tiles back and forth, so that none always gets the longest of a round."""
    programs, me = tl.num_programs(0), tl.program_id(0)
    return turn * programs + tl.where(turn % 2 == 0, me, programs - 1 - me)


@triton.jit
def row_tile(
    schedule: tl.tensor,
    turn: tl.tensor,
    turns: tl.tensor,
    EXPERTS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> Tile:
    """This program's tile of a GEMM with ACROSS column tiles; empty past its last turn."""
    index = tl.where(turn < turns, _my_index(turn), 0)
    return listed_row_tile(schedule, index, turn < turns, EXPERTS, ACROSS)


@triton.jit
def listed_row_tile(
    schedule: tl.tensor,
    index: tl.tensor,
    due: tl.tensor,
    EXPERTS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> Tile:
    """The tile that comes `index`th. It is empty if it is a spare one, or not `due`."""
    expert, start, count, before = _read(schedule, EXPERTS + index // ACROSS, due)
    within, height = index - before * ACROSS, tl.maximum(tl.cdiv(count, TILE_ROWS), 1)
    above = within % height * TILE_ROWS
    rows = tl.minimum(count - above, TILE_ROWS)
    return Tile(expert, start + above, rows, 0 * rows, within // height)


@triton.jit
def wgrad_tile(
    schedule: tl.tensor, turn: tl.tensor, turns: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> Tile:
    """The same for a wgrad. The short tiles come last, and even out the loads."""
    return listed_wgrad_tile(schedule, _my_index(turn), turn < turns, DOWN, ACROSS)


@triton.jit
def listed_wgrad_tile(
    schedule: tl.tensor, index: tl.tensor, due: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> Tile:
    expert, start, count, _ = _read(schedule, index // (DOWN * ACROSS), due)
    down, across = visit(index % (DOWN * ACROSS), DOWN, ACROSS)
    return Tile(expert, start, count, down, across)
