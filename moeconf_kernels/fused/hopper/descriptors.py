"""How TMA sees each tensor, and where a block lies in that view.

Every view has five dimensions, chosen so that one copy brings a whole operand of a tile: each
further copy would cost the loading warps time that they do not have.
"""

import functools

import torch
import triton.language as tl
from torch import Tensor

from moeconf_kernels.fused.hopper import BLOCK
from moeconf_kernels.fused.hopper.compat import TensorDescriptor, gl, gluon
from moeconf_kernels.fused.scattered import Matrices, base_of, sizes_for_tma
from moeconf_kernels.fused.tma import Coordinates, View, bind, placeholder, ragged_rows
from moeconf_kernels.packed.matrices import PackedMatrices

_LAYOUTS = {size: gl.NVMMASharedLayout(128, element_bitwidth=8 * size, rank=5) for size in (2, 4)}


def describe_rows(
    rows: Tensor | None, parts: int = 1, *, parts_a_copy: int = 1, rows_a_copy: int = BLOCK
) -> View | None:
    """A contiguous matrix, cut into `parts` of equally many columns."""
    if rows is None:
        return None
    return bind(_rows_view(rows.dtype, rows.shape[1], parts, parts_a_copy, rows_a_copy), rows)


@functools.cache
def _rows_view(dtype: torch.dtype, columns: int, parts: int, *a_copy: int) -> View:
    box = [1, 1, *a_copy, BLOCK]
    return TensorDescriptor(placeholder(dtype), *ragged_rows(columns, parts), box, _LAYOUTS[2])


def describe_weight(weight: Matrices, blocks_a_copy: int, halves: int = 1) -> View:
    """[experts, columns, depth] in blocks of columns, which alternate between the `halves`."""
    view = _weight_view(weight.dtype, sizes_for_tma(weight), weight.stride(), blocks_a_copy, halves)
    return bind(view, base_of(weight))


@functools.cache
def _weight_view(
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    steps: tuple[int, ...],
    blocks_a_copy: int,
    halves: int,
) -> View:
    (experts, columns, depth), (by_expert, by_column, by_depth) = sizes, steps
    half = columns // halves
    shape = [experts, half // BLOCK, halves]
    strides = [by_expert, BLOCK * by_column, half * by_column]
    if by_depth == 1:
        shape, strides = [*shape, BLOCK, depth], [*strides, by_column, 1]
    else:
        shape, strides = [*shape, depth, BLOCK], [*strides, by_depth, 1]
    box = [1, blocks_a_copy // halves, halves, BLOCK, 2 * BLOCK // dtype.itemsize]
    return TensorDescriptor(placeholder(dtype), shape, strides, box, _LAYOUTS[dtype.itemsize])


def describe_codes(weight: PackedMatrices, halves: int) -> View:
    """As `describe_weight`, with the codes of 64 values in the place of those. Codes of 4 bits
    go as words, which is how they are decoded."""
    codes = weight.codes if weight.format == "fp8" else weight.codes.view(torch.int32)
    return bind(
        _codes_view(codes.dtype, codes.shape, weight.shape, weight.transposed, halves), codes
    )


@functools.cache
def _codes_view(
    dtype: torch.dtype,
    stored: tuple[int, ...],
    sizes: tuple[int, ...],
    transposed: bool,
    halves: int,
) -> View:
    (_, rows, width), (experts, columns, depth) = stored, sizes
    blocks = columns // halves // BLOCK
    if transposed:
        line = width * BLOCK // columns
        shape, strides = [depth, line], [line, blocks * line, width, 1]
    else:
        line = width * BLOCK // depth
        shape, strides = [BLOCK, width], [BLOCK * width, blocks * BLOCK * width, width, 1]
    return TensorDescriptor(
        placeholder(dtype),
        [experts, blocks, halves, *shape],
        [rows * width, *strides],
        [1, 4 // halves, halves, BLOCK, line],
        gl.NVMMASharedLayout(line * dtype.itemsize, 8 * dtype.itemsize, rank=5),
    )


@gluon.jit
def weights_at(
    place: tl.tensor, block: tl.tensor, depth: tl.tensor, TRANSPOSED: gl.constexpr
) -> Coordinates:
    place = place.to(gl.int32)
    return (place, block, 0, depth, 0) if TRANSPOSED else (place, block, 0, 0, depth)
