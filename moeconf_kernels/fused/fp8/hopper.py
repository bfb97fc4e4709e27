"""The FP8 GEMMs for Hopper. `interface.Family` says what each function computes."""

import functools
import math

import torch
from torch import Tensor

from moeconf_kernels.blockwise import BLOCK
from moeconf_kernels.fused import tma
from moeconf_kernels.fused.fp8 import portable
from moeconf_kernels.fused.fp8.hopper_kernel import SCALES, VALUES, gemm_fp8
from moeconf_kernels.fused.fp8.operands import Squares, Weight
from moeconf_kernels.fused.fp8.tiles import Form
from moeconf_kernels.fused.hopper.compat import TensorDescriptor
from moeconf_kernels.fused.hopper.descriptors import describe_rows, describe_weight
from moeconf_kernels.fused.hopper.launch import launch_persistent
from moeconf_kernels.fused.routing import AnyRouting, most_tiles
from moeconf_kernels.fused.scattered import Matrices, places_of
from moeconf_kernels.fused.tiling import ceil_div


def gemm(
    rows: Squares,
    weight: Weight,
    bias: Tensor | None,
    bias_factors: Tensor | None,
    routing: AnyRouting,
    dtype: torch.dtype,
) -> Tensor:
    if routing.rows == 0 or dtype == torch.float32:  # a descriptor needs an address
        return portable.gemm(rows, weight, bias, bias_factors, routing, dtype)
    experts, left, right, _ = weight.scales.shape
    out = rows.scales.new_empty((routing.rows, right * BLOCK), dtype=dtype)
    operands = *_describe(rows, 1), *_describe(weight, 2)
    arguments = *operands, bias, bias_factors, describe_rows(out), None
    _launch(arguments, routing, Form(experts, left, right), most_tiles(routing, BLOCK))
    return out


def wgrad(
    left: Squares, right: Squares, routing: AnyRouting, out: Matrices, accumulate: bool = False
) -> None:
    if tma.is_transposed(out):
        left, right, out = right, left, out.mT
    if not tma.can_address(out):
        portable.wgrad(left, right, routing, out, accumulate)
        return
    form = Form(routing.experts, left.scales.shape[1], right.scales.shape[1], True, accumulate)
    operands = *_describe(left, 1), *_describe(right, 2)
    arguments = *operands, None, None, describe_weight(out, blocks_a_copy=1), places_of(out)
    _launch(arguments, routing, form, form.experts * form.left)


def _launch(arguments: tuple[object, ...], routing: AnyRouting, form: Form, down: int) -> None:
    tiles, table = down * ceil_div(form.right, 2), routing.schedule
    launch_persistent(gemm_fp8, tiles, table.device, (*arguments, table), form)


def _describe(operand: Squares | Weight, squares_a_copy: int) -> list[tma.View]:
    return [tma.bind(_view(part.dtype, part.shape, squares_a_copy), part) for part in operand]


@functools.lru_cache(maxsize=1024)
def _view(dtype: torch.dtype, shape: torch.Size, squares_a_copy: int) -> tma.View:
    """Values as one column of squares, or scales as one vector."""
    size, lines, base = math.prod(shape), squares_a_copy * BLOCK, tma.placeholder(dtype)
    if dtype == torch.float32:
        return TensorDescriptor(base, [size], [1], [lines], SCALES.value)
    return TensorDescriptor(base, [size // BLOCK, BLOCK], [BLOCK, 1], [lines, BLOCK], VALUES.value)
