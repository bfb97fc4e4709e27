"""How the kernels that quantize rows share out their work.

A program takes a *strip* of a square: some of its rows, or for a transpose some of its columns.
Either holds whole blocks. A whole square in both forms would need so many registers that a
multiprocessor had nothing to run while it waits for memory. A square's programs are neighbours, so
the second kind finds its input in the L2 cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.fp8 import e4m3, tiles
from moeconf_kernels.fused.fp8.e4m3 import BLOCK
from moeconf_kernels.fused.routing import AnyRouting, most_tiles
from moeconf_kernels.fused.schedule import Tile


class Cut(NamedTuple):
    """What is fixed when such a kernel is compiled."""

    experts: int
    width: int
    lines: int
    """The rows or columns of a strip."""
    plain: bool
    """There are strips of rows."""
    transposed: bool
    """There are strips of columns."""
    powers_of_two: bool
    """Of the scales."""


class Strip(NamedTuple):
    row: tl.tensor
    slot: tl.tensor
    present: tl.tensor
    """Whether the tile has that row."""
    place: tl.tensor
    """That of its row tile in `Squares`."""
    top: tl.tensor
    """Its first row within that tile."""
    left: tl.tensor
    """Its first column."""


def programs(routing: AnyRouting, cut: Cut) -> int:
    return most_tiles(routing, BLOCK.value) * (cut.plain + cut.transposed) * cut.width // cut.lines


@triton.jit
def my_tile(table: tl.tensor, CUT: tl.constexpr) -> Tile:
    """This program's row tile, and its square's place across it."""
    ACROSS: tl.constexpr = CUT.width // BLOCK
    square = tl.program_id(0) // ((CUT.plain + CUT.transposed) * BLOCK // CUT.lines)
    tile = schedule.listed_row_tile(table, square // ACROSS, True, CUT.experts, 1)
    return Tile(tile.expert, tile.start, tile.count, tile.down, square % ACROSS)


@triton.jit
def is_mine(tile: Tile, CUT: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Whether this program has a strip of that kind."""
    mine = tile.count > 0
    if CUT.plain and CUT.transposed:
        mine &= tl.program_id(0) // (BLOCK // CUT.lines) % 2 == TRANSPOSED
    return mine


@triton.jit
def my_strip(
    tile: Tile, slot_of_row: tl.tensor, CUT: tl.constexpr, TRANSPOSED: tl.constexpr
) -> Strip:
    first = tl.program_id(0) % (BLOCK // CUT.lines) * CUT.lines
    top, left = first * (1 - TRANSPOSED), tile.across * BLOCK + first * TRANSPOSED
    line = top + tl.arange(0, BLOCK if TRANSPOSED else CUT.lines)
    row, present = tile.start + line, line < tile.count
    slot = row if slot_of_row is None else tl.load(slot_of_row + row, present, other=0)
    return Strip(row.to(tl.int64), slot, present, tiles.place_of_rows(tile), top, left)


@triton.jit
def load(starts: tl.tensor, strip: Strip, COLUMNS: tl.constexpr) -> tl.tensor:
    """From each row's pointer on. Rows that the tile lacks are zeros."""
    at = starts[:, None] + tl.arange(0, COLUMNS)[None, :]
    return tl.load(at, strip.present[:, None], other=0.0).to(tl.float32)


@triton.jit
def store(
    out: tl.tuple,
    strip: Strip,
    left: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """Quantize into the values and scales `out`, if any, from column `left` of WIDTH."""
    if out[0] is not None:
        if TRANSPOSED:
            forth, back = e4m3.scales_for(tl.max(tl.abs(block), 0), CUT.powers_of_two)
            codes = e4m3.encode(block * forth[None, :]).reshape(4, BLOCK // 4, block.shape[1])
            # A wgrad sums over the rows, so their order is free. This one puts four rows that a
            # thread holds into one word.
            codes = codes.permute(2, 1, 0).reshape(block.shape[1], BLOCK)
        else:
            forth, back = e4m3.scales_for(tl.max(tl.abs(block), 1), CUT.powers_of_two)
            codes = e4m3.encode(block * forth[:, None])
        first = strip.place.to(tl.int64) * WIDTH + left + strip.top
        e4m3.store_lines(out[0], out[1], first, codes, back)
