"""The experts as one autograd function of the rows, their probabilities and every parameter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import presorted
from moeconf_kernels.fused.experts import why_not_fused
from moeconf_kernels.fused.families import family_for
from moeconf_kernels.fused.fp8.operands import QuantizedExperts
from moeconf_kernels.fused.routing import SortedRows
from moeconf_kernels.fused.scattered import places_of, scattered
from moeconf_kernels.fused.sort import schedule_sorted
from moeconf_kernels.megatron import fp8
from moeconf_kernels.megatron.linear import Parameters


class _Call(NamedTuple):
    fc1: Parameters
    fc2: Parameters
    rows: SortedRows
    activation: Callable[[Tensor], Tensor]


@torch.compiler.disable
def run_experts(
    x: Tensor,
    counts: Tensor,
    probs: Tensor,
    layers: tuple[Parameters, Parameters],
    activation: Callable[[Tensor], Tensor],
    in_fp8: bool = False,
    quantized: QuantizedExperts | None = None,
) -> Tensor:
    fc1, fc2 = layers
    if obstacle := why_not_fused(x.device):
        raise RuntimeError(f"FusedExperts cannot run on {x.device}: {obstacle}")
    if torch.is_autocast_enabled(x.device.type):  # a cast of the weights would be a copy
        x = x.to(fc1.weights[0].dtype)
    for each in *fc1.weights[:1], *fc1.biases[:1], *fc2.weights[:1], *fc2.biases[:1]:
        if (each.dtype, each.device) != (x.dtype, x.device):
            raise TypeError(
                f"the rows are {x.dtype} on {x.device}, but the experts are {each.dtype} on "
                f"{each.device}"
            )
    tensors = x, probs, *fc1.weights, *fc1.biases, *fc2.weights, *fc2.biases
    keep = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    with torch.cuda.device_of(x):
        rows = schedule_sorted(counts, x.shape[0], x.device)
        if in_fp8:
            assert isinstance(activation, Activation)
            call = fp8.Call(fc1, fc2, rows, activation, quantized)
            y: Tensor = fp8.Experts.apply(call, keep, *tensors)
        else:
            y = _Experts.apply(_Call(fc1, fc2, rows, activation), keep, *tensors)
    return y


def _locate(
    parameters: Parameters, activation: object, before: presorted.Linear | None = None
) -> presorted.Linear:
    """The parameters where they lie now, with the kernel family for them."""
    weight = scattered(parameters.weights)
    if before is not None and places_of(before.weight) is weight.places:
        return before
    family = family_for(weight, activation if isinstance(activation, Activation) else None)
    return presorted.Linear(family, weight, parameters.stacked_biases())


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, keep: bool, x: Tensor, probs: Tensor, *_: Tensor) -> Tensor:
        fc1, fc2 = _locate(call.fc1, call.activation), _locate(call.fc2, None)
        y, preact = presorted.forward(x, probs, fc1, fc2, call.rows, call.activation, keep)
        ctx.call, ctx.located = call, (fc1, fc2)
        ctx.save_for_backward(x, probs, preact)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (x, probs, preact), (fc1, fc2, rows, activation) = ctx.saved_tensors, ctx.call
        ctx.maybe_clear_saved_tensors()
        grad_preact, grad_probs, wgrad = presorted.fc2_backward(
            grad_y, preact, probs, _locate(fc2, None, ctx.located[1]), rows, activation
        )
        of_fc2 = fc2.owner.gradients(fc2, wgrad)
        del preact, wgrad  # before the rows' gradient is allocated
        grad_x, wgrad = presorted.fc1_backward(
            grad_preact, x, _locate(fc1, activation, ctx.located[0]), rows, ctx.needs_input_grad[2]
        )
        return None, None, grad_x, grad_probs, *fc1.owner.gradients(fc1, wgrad), *of_fc2
