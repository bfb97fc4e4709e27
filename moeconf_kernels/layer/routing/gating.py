"""The router's GEMM, from tokens to logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from moeconf_kernels.layer.routing.custom_ops import custom_op_when_compiled

ROUTER_DTYPES = {None: None, "fp32": torch.float32, "fp64": torch.float64}


def gate(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """Logits [T, E] in `dtype`, or in that of `x`. No upcast copy of `x` is kept."""
    if dtype is None:
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    logits: Tensor = _RouterGemm.apply(x, weight, dtype)
    return logits if bias is None else logits + bias.to(dtype)


def _router_gemm(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    half = x.dtype == weight.dtype and x.itemsize == 2
    with torch.autocast(x.device.type, enabled=False):
        if half and x.is_cuda and dtype == torch.float32 and x.numel():
            # Tensor cores sum in float32 anyway; this only spares the result its rounding.
            return torch.mm(x, weight.T, out_dtype=dtype)
        return torch.mm(x.to(dtype), weight.to(dtype).T)


_gemm = custom_op_when_compiled(
    _router_gemm, lambda x, weight, dtype: x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)
)


class _RouterGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _gemm(x, weight, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        # Both gradients end in the operands' precision, so float32 GEMMs would buy nothing.
        if grad.dtype != torch.float64:
            grad = grad.to(torch.promote_types(x.dtype, weight.dtype))
        needs_x, needs_weight, _ = ctx.needs_input_grad
        grad_x = (grad @ weight.to(grad.dtype)).to(x.dtype) if needs_x else None
        grad_weight = (grad.T @ x.to(grad.dtype)).to(weight.dtype) if needs_weight else None
        return grad_x, grad_weight, None
