"""Tile sizes of the thin kernels, which memory bounds. Several programs share a multiprocessor."""

from typing import NamedTuple

from moeconf_kernels.fused.lora import SMALLEST_RANK

_ELEMENTS_TO_CONVERT = 4096
_EXPERTS_TO_CONVERT = 32
INDEX_STAGES = 2
"""Further stages, which load the indices of gathered rows and need next to no memory."""


class ThinTile(NamedTuple):
    """Tuned on an H200 at ranks 16 and 64. Each fits the 99 KiB of the smallest GPU."""

    ranks: int
    depth: int
    """Along the sum: columns for `project`, and rows for `gradient`."""
    warps: int
    stages: int = 3
    size: int = 128
    """Columns of a gradient."""


def project_tile(rank: int, itemsize: int) -> ThinTile:
    if itemsize > 2:  # float32 GEMMs keep their operands in registers
        return ThinTile(SMALLEST_RANK, 32, 4)
    if rank >= 128:
        return ThinTile(128, 64, 8)
    return ThinTile(rank, 64, 4)


def gradient_tile(rank: int, itemsize: int) -> ThinTile:
    if itemsize > 2:
        return ThinTile(SMALLEST_RANK, 32, 4)
    if rank >= 128:
        return ThinTile(128, 32, 8, stages=4)
    return ThinTile(rank, 32, 4, stages=4)


def convert_tile(experts: int, across_experts: bool) -> tuple[int, int]:
    """Its experts, and its length along a factor's long side."""
    tile_experts = 1
    while across_experts and tile_experts < min(experts, _EXPERTS_TO_CONVERT):
        tile_experts *= 2
    return tile_experts, _ELEMENTS_TO_CONVERT // (tile_experts * SMALLEST_RANK)
