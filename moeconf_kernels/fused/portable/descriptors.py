"""How TMA sees the operands of the portable kernels. What it cannot address stays a pointer."""

import functools

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moeconf_kernels.fused import tma
from moeconf_kernels.fused.scattered import Matrices, base_of, sizes_for_tma
from moeconf_kernels.fused.tma import View


def describe_rows(rows: Tensor | None, block: tuple[int, int], parts: int = 1) -> View:
    """A contiguous matrix, cut into `parts` of equally many columns."""
    if rows is None or rows.shape[1] // parts * rows.itemsize % tma.ALIGNMENT:
        return rows
    return tma.bind(_rows_view(rows.dtype, rows.shape[1], block, parts), rows)


@functools.cache
def _rows_view(dtype: torch.dtype, columns: int, block: tuple[int, int], parts: int) -> View:
    shape, strides = tma.ragged_rows(columns, parts)
    return TensorDescriptor(tma.placeholder(dtype), shape, strides, [1, 1, 1, *block])


def describe_weight(weight: Matrices, block: tuple[int, int], halves: int = 1) -> View:
    """[experts, columns, depth]. A block takes its columns from each of the `halves` in turn."""
    if not tma.can_address(weight) or (halves > 1 and tma.is_transposed(weight)):
        return base_of(weight)
    view = _weight_view(weight.dtype, sizes_for_tma(weight), weight.stride(), block, halves)
    return tma.bind(view, base_of(weight))


@functools.cache
def _weight_view(
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    steps: tuple[int, ...],
    block: tuple[int, int],
    halves: int,
) -> View:
    (experts, columns, depth), (by_expert, by_column, by_depth) = sizes, steps
    if by_depth == 1:
        half = columns // halves
        shape, strides = [experts, halves, half, depth], [by_expert, half * by_column, by_column, 1]
        box = [1, halves, block[0] // halves, block[1]]
    else:
        shape, strides, box = [experts, depth, columns], [by_expert, by_depth, 1], [1, *block[::-1]]
    return TensorDescriptor(tma.placeholder(dtype), shape, strides, box)
