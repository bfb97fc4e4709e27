"""Which squares belong to a tile of the schedule."""

from typing import NamedTuple

import triton
import triton.language as tl

from moeconf_kernels.fused.fp8.e4m3 import BLOCK
from moeconf_kernels.fused.schedule import Tile


class Form(NamedTuple):
    """What is fixed when a GEMM is compiled."""

    experts: int
    left: int
    """Squares across the left operand: along the sum, or in a wgrad down the result."""
    right: int
    """Squares across the result."""
    wgrad: bool = False
    accumulate: bool = False


@triton.jit
def place_of_rows(tile: Tile) -> tl.tensor:
    """The place in `Squares` of the row tile that begins at `tile.start`.

    An expert's places follow each other. Each expert before it leaves room for one partial tile.
    """
    return tile.start // BLOCK + tile.expert


@triton.jit
def first_squares(
    tile: Tile, column: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first square of each operand for the result's `column`th square, and the sum's steps.

    A step moves on by `FORM.right` squares on the right, and by `left_stride` on the left.
    """
    place = place_of_rows(tile)
    if FORM.wgrad:
        steps = (tile.count + BLOCK - 1) // BLOCK
        return place * FORM.left + tile.down, place * FORM.right + column, steps
    else:
        steps = FORM.left  # this makes it a tensor, and Triton 3.7 returns no plain int
        return place * FORM.left, tile.expert * FORM.left * FORM.right + column, steps


@triton.constexpr_function
def left_stride(form: Form) -> int:
    return form.left if form.wgrad else 1
