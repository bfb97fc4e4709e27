"""Tile sizes, from the problem and the GPU's limits. Nothing is tuned at run time."""

import functools
from typing import NamedTuple

import torch

from moeconf_kernels.fused.hardware import Gpu
from moeconf_kernels.fused.routing import SCHEDULED_ROWS

SMALLEST = 16
"""The least that a tensor core multiplies, in every dimension."""
FEW_ROWS = 48
"""For each expert, on average. Up to here reading the weights takes longer than multiplying."""
_RESERVE = 2048
"""Bytes of shared memory for barriers and indices."""


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    """Operands that are not gathered come through TMA descriptors."""
    persistent: bool = False
    """A program works through many tiles, and loads the next while TMA writes the last."""
    index_stages: int = 0
    """Further stages, which load the indices of gathered rows and need next to no memory."""

    def shared_memory(self, itemsize: int) -> int:
        staging = self.rows * self.columns // 2 if self.persistent else 0
        return (self.stages * (self.rows + self.columns) * self.depth + staging) * itemsize


@functools.cache
def gemm_tile(rows: int, columns: int, depth: int, itemsize: int, gpu: Gpu, gather: bool) -> Tile:
    """`rows` is what `tile_rows` gave."""
    if rows == 16:
        wanted = Tile(16, 64, 128, 4, 4)
    elif rows == 64:
        wanted = Tile(64, 128, 64, 4, 4)
    elif not gpu.has_tma:
        wanted = Tile(128, 256, 64, 8, 3)
    elif gather:
        wanted = Tile(128, 256, 64, 8, 4, tma=True)
    else:
        wanted = Tile(SCHEDULED_ROWS, 256, 64, 8, 3, tma=True, persistent=True)
    return _fit(wanted, rows, max(columns, 2 * SMALLEST), depth, itemsize, gpu)


@functools.cache
def packed_tile(rows: int, columns: int, depth: int, itemsize: int, gpu: Gpu) -> Tile:
    """The same for a packed weight. Two programs should fit, so that one decodes while the other
    multiplies."""
    if rows == 16:
        wanted = Tile(16, 128, 64, 4, 4)
    elif rows == 64:
        wanted = Tile(64, 128, 64, 4, 3)
    else:
        wanted = Tile(128, 128, 64, 8, 3)
    return _fit(wanted, rows, max(columns, 2 * SMALLEST), depth, itemsize, gpu)


def tile_rows(rows_per_expert: float) -> int:
    """Three heights only, so that a new token count seldom compiles a new kernel."""
    if rows_per_expert <= 8:
        return 16
    return 64 if rows_per_expert <= FEW_ROWS else 128


@functools.cache
def wgrad_tile(rows: int, columns: int, itemsize: int, gpu: Gpu, gather: bool) -> Tile:
    wanted = Tile(128, 256 if gpu.has_tma else 128, 64, 8, 3, gpu.has_tma, index_stages=2 * gather)
    return _fit(wanted, rows, columns, wanted.depth, itemsize, gpu)


def allows_tf32(dtype: torch.dtype) -> bool:
    """float32 GEMMs use TF32 exactly when torch's own do."""
    return dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"


def _fit(wanted: Tile, rows: int, columns: int, depth: int, itemsize: int, gpu: Gpu) -> Tile:
    """Shrink a tile to the problem, and then to the shared memory."""
    if itemsize > 2:  # float32 GEMMs keep their operands in registers
        wanted = Tile(min(wanted.rows, 64), min(wanted.columns, 64), 32, 4, 3)
    sizes = zip(wanted[:3], (rows, columns, depth), strict=True)
    rows, columns, depth = (min(most, _cover(size)) for most, size in sizes)
    warps = wanted.warps if rows * columns > 8192 else 4
    tile = wanted._replace(rows=rows, columns=columns, depth=depth, warps=warps)
    while tile.shared_memory(itemsize) + _RESERVE > gpu.shared_memory:
        if tile.columns > 128:
            tile = tile._replace(columns=tile.columns // 2)
        else:
            tile = tile._replace(depth=tile.depth // 2)
    return tile


def _cover(size: int) -> int:
    return max(SMALLEST, 1 << (size - 1).bit_length())
