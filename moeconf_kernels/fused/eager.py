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
from moeconf_kernels.fused import precisions, replay, routed
from moeconf_kernels.fused.launching import rehearse
from moeconf_kernels.fused.passes import Operands, Wanted
from moeconf_kernels.fused.replay import Tensors
from moeconf_kernels.fused.routing import Routing

_OPERANDS = len(Operands._fields)
_compiled_for: set[tuple[object, ...]] = set()


def eager_experts(
    operands: Operands,
    expert_ids: Tensor,
    activation: Activation,
    wanted: Wanted,
    scales: tuple[float, float],
    transposed: tuple[bool, bool],
    packings: tuple[str | None, str | None],
    quantized: Sequence[Tensor] | None,
) -> Tensor:
    """For FP8, `quantized` is empty or holds the tensors of a `QuantizedExperts`."""
    precision = precisions.PLAIN if quantized is None else precisions.FP8
    x, w1, w2, quantized = operands.x, operands.w1, operands.w2, quantized or ()
    with torch.cuda.device_of(w1):
        both = routed.weights_of(operands, packings, x.dtype)
        call = routed.call_for(precision, *both, activation, wanted, scales, transposed, packings)
        layout = w1.device, x.dtype, w1.shape, w1.stride(), w2.stride(), expert_ids.shape[1]
        kind = layout, call.families, activation.key, wanted, packings, len(quantized)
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
        ctx: Any, others: tuple[routed.Call, Tensor, Sequence[Tensor]], *operands: Any
    ) -> Tensor:
        call, expert_ids, quantized = others
        x, inputs = operands[0], [*operands, expert_ids, *quantized[:4]]
        results = replay.run(_forward, call, inputs, x.device, x.dtype)
        if any(call.wanted):
            ctx.settings = call, len(quantized[4:])
            ctx.save_for_backward(*routed.for_backward(operands), *quantized[4:], *results[1:])
        y: Tensor = results[0]
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        """Only under `create_graph` is there a second derivative to refuse."""
        return (_guarded_gradients if torch.is_grad_enabled() else _gradients)(ctx, grad_y)


def _gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd has made the forward pass's device and stream current."""
    inputs = [*ctx.saved_tensors, grad_y]
    ctx.maybe_clear_saved_tensors()
    gradients = replay.run(_backward, ctx.settings, inputs, grad_y.device, grad_y.dtype)
    return None, *gradients, None, None  # the last are for the weights' scales


_guarded_gradients = once_differentiable(_gradients)


def _forward(call: routed.Call, inputs: Tensors) -> Tensors:
    """The output, the routing's tables, and what the pass keeps."""
    expert_ids, *quantized = inputs[_OPERANDS:]
    y, routing, kept = routed.forward(call, Operands(*inputs[:_OPERANDS]), expert_ids, quantized)
    return [y, *routing, *kept]


def _backward(settings: tuple[routed.Call, int], inputs: Tensors) -> Tensors:
    """`inputs` are what was saved, and then the output's gradient."""
    call, copies = settings
    tables_start = _OPERANDS + copies
    tables_end = tables_start + len(Routing._fields)
    operands, quantized = Operands(*inputs[:_OPERANDS]), inputs[_OPERANDS:tables_start]
    routing = Routing(*inputs[tables_start:tables_end])
    *kept, grad_y = inputs[tables_end:]
    inputs.clear()  # so that emptying `kept` frees the pre-activation
    return [*routed.backward(call, grad_y, operands, routing, kept, quantized)]
