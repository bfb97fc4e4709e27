"""How the copy engine sees each tensor, and where a block lies in that view.

Every view has five dimensions, chosen so that one copy brings a whole operand of a tile: each
further copy would cost the loading warps time that they do not have.
"""

import functools
from typing import TypeAlias

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from moeconf_kernels.fused.hopper import BLOCK

Coordinates: TypeAlias = tl.tuple
_LAYOUT = gl.NVMMASharedLayout(128, element_bitwidth=16, rank=5)


def describe_rows(
    rows: torch.Tensor | None, parts: int = 1, *, parts_a_copy: int = 1, rows_a_copy: int = BLOCK
) -> TensorDescriptor | None:
    """A contiguous matrix, cut into `parts` of equally many columns."""
    if rows is None:
        return None
    box = [1, 1, parts_a_copy, rows_a_copy, BLOCK]
    return TensorDescriptor(rows, *_ragged(rows.shape[1], parts), box, _LAYOUT)


@functools.cache
def _ragged(columns: int, parts: int) -> tuple[list[int], list[int]]:
    rows = torch.empty(2, parts, columns // parts, dtype=torch.bfloat16, device="meta")
    ragged = create_ragged_descriptor(rows.transpose(0, 1), [1, BLOCK, BLOCK], ragged_dim=1)
    return ragged.shape, ragged.strides


@gluon.jit
def rows_at(
    start: tl.tensor, count: tl.tensor, part: tl.tensor, row: tl.tensor, column: tl.tensor
) -> Coordinates:
    """Within `count` rows from `start`. Past them a copy reads zeros and writes nothing."""
    first, second, shifted_row = to_ragged_indices(start, count, row)
    return first, second, part, shifted_row, column


def is_transposed(weight: torch.Tensor) -> bool:
    return weight.stride(2) != 1


def describe_weight(weight: torch.Tensor, blocks_a_copy: int, halves: int = 1) -> TensorDescriptor:
    """[experts, columns, depth] in blocks of columns, which alternate between the `halves`."""
    (experts, columns, depth), (by_expert, by_column, by_depth) = weight.shape, weight.stride()
    half = columns // halves
    shape, strides = (
        [experts, half // BLOCK, halves],
        [by_expert, BLOCK * by_column, half * by_column],
    )
    if is_transposed(weight):
        shape, strides = [*shape, depth, BLOCK], [*strides, by_depth, 1]
    else:
        shape, strides = [*shape, BLOCK, depth], [*strides, by_column, 1]
    box = [1, blocks_a_copy // halves, halves, BLOCK, BLOCK]
    return TensorDescriptor(weight, shape, strides, box, _LAYOUT)


@gluon.jit
def weights_at(
    expert: tl.tensor, block: tl.tensor, depth: tl.tensor, TRANSPOSED: gl.constexpr
) -> Coordinates:
    return (expert, block, 0, depth, 0) if TRANSPOSED else (expert, block, 0, 0, depth)
