"""The experts as one autograd function, for plain eager calls in any precision.

It runs what the operators run. Going through the dispatcher five times a step adds to the host's
time, which can leave a fast GPU waiting.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import precisions, routed
from moeconf_kernels.fused.launching import rehearse
from moeconf_kernels.fused.passes import Operands, Wanted
from moeconf_kernels.fused.routing import Routing

_OPERANDS = len(Operands._fields)
_TABLES_END = _OPERANDS + len(Routing._fields)
_compiled_for: set[tuple[object, ...]] = set()


def eager_experts(
    operands: Operands,
    expert_ids: Tensor,
    activation: Activation,
    wanted: Wanted,
    scales: tuple[float, float],
    quantized: Sequence[Tensor] | None,
) -> Tensor:
    """For FP8, `quantized` is empty or holds the tensors of a `QuantizedExperts`."""
    precision = precisions.PLAIN if quantized is None else precisions.FP8
    w1, w2, quantized = operands.w1, operands.w2, quantized or ()
    with torch.cuda.device_of(w1):
        call = routed.call_for(precision, w1, w2, activation, wanted, scales)
        layout = w1.device, w1.dtype, w1.shape, w1.stride(), w2.stride(), expert_ids.shape[1]
        kind = layout, call.families, activation.key, wanted, len(quantized)
        if w1.is_cuda and kind not in _compiled_for:
            _compiled_for.add(kind)
            compile_ahead(call, operands, expert_ids, quantized)
        return _Experts.apply((call, expert_ids, quantized), *operands)


def compile_ahead(
    call: routed.Call, operands: Operands, expert_ids: Tensor, quantized: Sequence[Tensor] = ()
) -> None:
    """One after the other, as each is first launched, the kernels take twice as long to compile."""

    def step() -> None:
        twins, copies = Operands(*map(_twin, operands)), [*map(_twin, quantized)]
        y, routing, kept = routed.forward(call, twins, _twin(expert_ids), copies[:4])
        if kept:
            routed.backward(call, y, twins, routing, kept, copies[4:])

    rehearse(step)


def _twin(tensor: Any) -> Any:
    if tensor is None:
        return None
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, others: tuple[routed.Call, Tensor, list[Tensor]], *tensors: Any
    ) -> Tensor:
        (ctx.call, expert_ids, quantized), operands = others, Operands(*tensors)
        y, routing, kept = routed.forward(ctx.call, operands, expert_ids, quantized[:4])
        if kept:
            ctx.kept_end = _TABLES_END + len(kept)
            ctx.save_for_backward(*routed.for_backward(operands), *routing, *kept, *quantized[4:])
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        """Only under `create_graph` is there a second derivative to refuse."""
        return (_guarded_gradients if torch.is_grad_enabled() else _gradients)(ctx, grad_y)


def _gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd has made the forward pass's device and stream current."""
    saved = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    operands, routing = Operands(*saved[:_OPERANDS]), Routing(*saved[_OPERANDS:_TABLES_END])
    kept, quantized = list(saved[_TABLES_END : ctx.kept_end]), saved[ctx.kept_end :]
    del saved  # so that emptying `kept` frees the pre-activation
    return None, *routed.backward(ctx.call, grad_y, operands, routing, kept, quantized)


_guarded_gradients = once_differentiable(_gradients)
