"""Quantized operands.

Each is made of *squares*: 128 x 128 values that lie together in memory, with the GEMM's sum along
their rows. Only the GEMMs read them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moeconf_kernels.blockwise import BLOCK, E4M3
from moeconf_kernels.fused.routing import AnyRouting


class Squares(NamedTuple):
    """Rows, or a transpose of them, with a scale for each row of each square.

    Each row tile of the schedule has its own squares, in which zeros stand for missing rows.
    """

    values: Tensor
    """[row tiles, columns / 128, 128, 128]"""
    scales: Tensor
    """[row tiles, columns / 128, 128]"""


class Weight(NamedTuple):
    """A weight [experts, columns, depth], with one scale for each square."""

    values: Tensor
    """[experts, depth / 128, columns / 128, 128, 128]"""
    scales: Tensor
    """[experts, depth / 128, columns / 128, 128]: repeated, to be loaded as those of rows are."""

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, deep, across, _ = self.scales.shape
        return experts, across * BLOCK, deep * BLOCK


class QuantizedExperts(NamedTuple):
    """What `quantize_experts` returns: both weights in FP8, and their transposes for the dgrads."""

    w1: Weight
    w2: Weight
    w1_transposed: Weight
    w2_transposed: Weight


def empty_squares(routing: AnyRouting, columns: int) -> Squares:
    """With room for every place that `tiles.place_of_rows` can give."""
    tiles = routing.rows // BLOCK + routing.experts
    return Squares(*_empty(routing.offsets, tiles, columns // BLOCK))


def empty_weight(like: Tensor, experts: int, columns: int, depth: int) -> Weight:
    return Weight(*_empty(like, experts, depth // BLOCK, columns // BLOCK))


def _empty(like: Tensor, *squares: int) -> tuple[Tensor, Tensor]:
    values = like.new_empty((*squares, BLOCK, BLOCK), dtype=E4M3)
    return values, like.new_empty((*squares, BLOCK), dtype=torch.float32)
