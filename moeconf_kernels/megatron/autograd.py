"""The experts as one autograd function of the rows, their probabilities and the parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import presorted
from moeconf_kernels.fused.families import family_for
from moeconf_kernels.fused.routing import SortedRows
from moeconf_kernels.fused.scattered import Scattered, places_of, scattered
from moeconf_kernels.fused.sort import schedule_sorted
from moeconf_kernels.megatron import fp8
from moeconf_kernels.megatron.ddp import untracked_if_idle
from moeconf_kernels.megatron.projection import Projection, any_trains, require_unchanged


class _Call(NamedTuple):
    fc1: Projection
    fc2: Projection
    rows: SortedRows
    activation: Callable[[Tensor], Tensor]


def run_experts(
    experts: Any,
    x: Tensor,
    counts: Tensor,
    probs: Tensor,
    fc1: Projection,
    fc2: Projection,
    activation: Callable[[Tensor], Tensor],
    in_fp8: bool,
) -> Tensor:
    """Each row through its expert, times its probability. The caller has checked the shapes."""
    config = experts.config
    if config.moe_apply_probs_on_input:
        x, probs = (probs[:, None] * x).to(x.dtype), torch.ones_like(probs)
    if torch.is_grad_enabled():
        fc1, fc2 = untracked_if_idle(experts, fc1), untracked_if_idle(experts, fc2)
    tensors = [probs, *fc1.for_autograd(), *fc2.for_autograd()]
    keep = torch.is_grad_enabled() and (x.requires_grad or any_trains(tensors))
    if keep and config.fp8 and not in_fp8:
        # In a model with FP8, EP overlap frees the rows of every layer, even of one in bf16.
        x = x.clone()
    with torch.cuda.device_of(x):
        rows = schedule_sorted(counts, x.shape[0], x.device)
        if in_fp8:
            assert isinstance(activation, Activation)
            may_cache = not config.disable_parameter_transpose_cache
            call = fp8.Call(fc1, fc2, rows, activation, may_cache)
            y: Tensor = fp8.Experts.apply(call, keep, x, *tensors)
        else:
            y = _Experts.apply(_Call(fc1, fc2, rows, activation), keep, x, *tensors)
    return y


def _linear(projection: Projection, weight: Scattered, activation: object) -> presorted.Linear:
    family = family_for(weight, activation if isinstance(activation, Activation) else None)
    return presorted.Linear(family, weight, projection.stacked_biases())


def _relocated(
    projection: Projection, before: presorted.Linear, activation: object
) -> presorted.Linear:
    weight = scattered(projection.weights)
    has_moved = places_of(before.weight) is not weight.places
    return _linear(projection, weight, activation) if has_moved else before


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, keep: bool, x: Tensor, probs: Tensor, *_: Tensor) -> Tensor:
        fc1, fc2, rows, activation = call
        first, second = _linear(fc1, fc1.located, activation), _linear(fc2, fc2.located, None)
        y, preact = presorted.forward(x, probs, first, second, rows, activation, keep)
        if keep:
            ctx.call, ctx.linears = call, (first, second)
            ctx.versions = fc1.versions(), fc2.versions()
            ctx.save_for_backward(x, probs, preact)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (x, probs, preact), (fc1, fc2, rows, activation) = ctx.saved_tensors, ctx.call
        ctx.maybe_clear_saved_tensors()
        require_unchanged(fc1, ctx.versions[0])
        require_unchanged(fc2, ctx.versions[1])
        first = _relocated(fc1, ctx.linears[0], activation)
        second = _relocated(fc2, ctx.linears[1], None)

        grad_preact, grad_probs, wgrad = presorted.fc2_backward(
            grad_y, preact, probs, second, rows, activation
        )
        of_fc2 = fc2.deliver(fc2, wgrad)
        del preact, wgrad  # before the rows' gradient is allocated
        grad_x, wgrad = presorted.fc1_backward(grad_preact, x, first, rows, ctx.needs_input_grad[2])
        return None, None, grad_x, grad_probs, *fc1.deliver(fc1, wgrad), *of_fc2
