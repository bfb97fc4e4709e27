"""Counting tiles, and mapping a program to its own."""

import triton
import triton.language as tl

GROUP = tl.constexpr(8)
"""Row tiles that are visited together, so that they share their operands in the L2 cache."""


def ceil_div(count: int, size: int) -> int:
    """For launchers: on the host, `triton.cdiv` is far slower."""
    return -(-count // size)


@triton.jit
def visit(index: tl.tensor, row_tiles: tl.tensor, column_tiles: int) -> tuple[tl.tensor, tl.tensor]:
    """The row tile and column tile that come `index`th."""
    first = index // (GROUP * column_tiles) * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = index - first * column_tiles
    return first + within % height, within // height


@triton.jit
def expert_spans(offsets: tl.tensor, EXPERTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Every expert with its first row and its row count, padded with empty ones."""
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    start = tl.load(offsets + expert, expert < EXPERTS, other=0)
    return expert, start, tl.load(offsets + expert + 1, expert < EXPERTS, other=0) - start


@triton.jit
def place_of(expert: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Where an expert's matrix lies; see `scattered`. Without `places` they are stacked."""
    if places is None:
        return expert
    else:
        return tl.load(places + expert)


@triton.jit
def find_row_tile(
    offsets: tl.tensor, index: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A row tile's expert, its first row, and that expert's rows from there on (0: no tile)."""
    expert, start, count = expert_spans(offsets, EXPERTS)
    tiles = (count + ROWS - 1) // ROWS
    within = index - (tl.cumsum(tiles, 0) - tiles)
    here = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(here, expert, 0)),
        tl.sum(tl.where(here, start + within * ROWS, 0)),
        tl.sum(tl.where(here, count - within * ROWS, 0)),
    )


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and right half. No value leaves its register."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
