"""Transformer Engine's blockwise FP8 recipe, in plain torch."""

import os
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from moeconf.model.fp8 import BLOCK as BLOCK

Recipe = Literal["blockwise"]
E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max


def scales_are_powers_of_two() -> bool:
    """Transformer Engine's switch lets a scale be any float32. slime sets it by default."""
    return os.environ.get("NVTE_FP8_BLOCK_SCALING_FP32_SCALES") != "1"


def check_recipe(fp8: object, *weights: Tensor) -> None:
    if fp8 != "blockwise":
        raise ValueError(f"fp8 must be None or 'blockwise', the only recipe here, not {fp8!r}")
    for size in [size for weight in weights for size in weight.shape[1:]]:
        if size % BLOCK:
            raise ValueError(
                f"blockwise FP8 needs hidden and intermediate sizes that are multiples of {BLOCK}, "
                f"not {size}"
            )


def quantized(matrix: Tensor, height: int = 1) -> Tensor:
    """What a float32 matrix is worth in E4M3, with a scale for each `height` x 128 block."""
    rows, columns = matrix.shape
    padded = F.pad(matrix, (0, -columns % BLOCK))
    blocks = padded.reshape(rows // height, height, padded.shape[1] // BLOCK, BLOCK)
    scale = _scale(blocks.abs().amax((1, 3), keepdim=True))
    values = (blocks * scale).clamp(-LARGEST, LARGEST).to(E4M3).float() / scale
    return values.reshape(padded.shape)[:, :columns]


def _scale(largest: Tensor) -> Tensor:
    """The highest scale that keeps `largest` within E4M3, or 1 where that says nothing."""
    scale = (torch.full_like(largest, LARGEST) / largest).clamp(max=torch.finfo(torch.float32).max)
    if scales_are_powers_of_two():
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where(largest.isfinite() & (largest > 0), scale, 1.0)


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` in float32. Each of its three GEMMs quantizes both operands along its sum.

    The gradient of `rows` is rounded to the weight's dtype, in which a GEMM writes it.
    """
    out: Tensor = _Linear.apply(rows, weight)
    return out


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """float32 values as `dtype` holds them. Their gradient keeps its precision."""
    return values + (values.to(dtype).float() - values).detach()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _gemm(rows, weight, BLOCK)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), (for_rows, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _gemm(grad, weight.T, BLOCK).to(weight.dtype).to(rows.dtype) if for_rows else None,
            _gemm(grad.T, rows.T, 1).to(weight.dtype) if for_weight else None,
        )


def _gemm(left: Tensor, right: Tensor, height: int) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return quantized(left.float()) @ quantized(right.float(), height).T
