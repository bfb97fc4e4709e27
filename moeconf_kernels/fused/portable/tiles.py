"""Tile sizes, from the problem and the GPU's limits. Nothing is tuned at run time."""

from typing import NamedTuple

from moeconf_kernels.fused.hardware import Gpu

SMALLEST = 16
"""The least that a tensor core multiplies, in every dimension."""
FEW_ROWS = 48
"""For each expert, on average. Up to here reading the weights takes longer than multiplying."""


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def shared_memory(self, itemsize: int) -> int:
        return self.stages * (self.rows + self.columns) * self.depth * itemsize


def product_tile(rows_per_expert: float, columns: int, depth: int, itemsize: int, gpu: Gpu) -> Tile:
    """Three row counts only, so that a new token count seldom compiles a new kernel."""
    if rows_per_expert <= 8:
        wanted = Tile(16, 64, 128, 4, 4)
    elif rows_per_expert <= FEW_ROWS:
        wanted = Tile(64, 128, 64, 4, 4)
    else:
        wanted = Tile(128, 256, 64, 8, 3)
    return _fit(wanted, wanted.rows, max(columns, 2 * SMALLEST), depth, itemsize, gpu)


def gradient_tile(rows: int, columns: int, itemsize: int, gpu: Gpu) -> Tile:
    # Loading the indices of the gathered rows takes pipeline stages of its own.
    wanted = Tile(128, 128, 64, 8, 5)
    return _fit(wanted, rows, columns, wanted.depth, itemsize, gpu)


def _fit(wanted: Tile, rows: int, columns: int, depth: int, itemsize: int, gpu: Gpu) -> Tile:
    """Shrink a tile to the problem, and then to the shared memory."""
    if itemsize > 2:  # float32 products keep their operands in registers
        wanted = Tile(min(wanted.rows, 64), min(wanted.columns, 64), 32, 4, 3)
    sizes = zip(wanted[:3], (rows, columns, depth), strict=True)
    rows, columns, depth = (min(most, _cover(size)) for most, size in sizes)
    tile = Tile(rows, columns, depth, wanted.warps if rows * columns > 8192 else 4, wanted.stages)
    while tile.shared_memory(itemsize) > gpu.shared_memory:
        if tile.columns > 128:
            tile = tile._replace(columns=tile.columns // 2)
        else:
            tile = tile._replace(depth=tile.depth // 2)
    return tile


def _cover(size: int) -> int:
    return max(SMALLEST, 1 << (size - 1).bit_length())
