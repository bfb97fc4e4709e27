"""The experts as one autograd function of the rows, their probabilities and the parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import precisions
from moeconf_kernels.fused.fp8.quantize import quantize_weight
from moeconf_kernels.fused.passes import Linear, Wanted, lora_of, parts_of, trained
from moeconf_kernels.fused.routing import SortedRows
from moeconf_kernels.fused.scattered import Scattered, scattered
from moeconf_kernels.fused.sort import schedule_sorted
from moeconf_kernels.lora import LoRA, refuse_in_fp8
from moeconf_kernels.megatron import weight_cache
from moeconf_kernels.megatron.ddp import untracked_if_idle
from moeconf_kernels.megatron.projection import Projection, any_trains, require_unchanged

_FACTORS = 4


class _Call(NamedTuple):
    precision: precisions.Precision
    projections: tuple[Projection, Projection]
    rows: SortedRows
    activation: Callable[[Tensor], Tensor]
    wanted: Wanted
    scales: tuple[float, float]
    """Of the two adapters."""
    may_cache: bool
    """Weights in FP8 may serve several micro-batches."""


def run_experts(
    experts: Any,
    x: Tensor,
    counts: Tensor,
    probs: Tensor,
    fc1: Projection,
    fc2: Projection,
    activation: Callable[[Tensor], Tensor],
    in_fp8: bool,
    lora1: LoRA | None = None,
    lora2: LoRA | None = None,
) -> Tensor:
    """Each row through its expert, times its probability. The caller has checked the shapes."""
    config = experts.config
    if in_fp8:
        refuse_in_fp8(lora1, lora2)
    if config.moe_apply_probs_on_input:
        x, probs = (probs[:, None] * x).to(x.dtype), torch.ones_like(probs)
    (a1, b1, scale1), (a2, b2, scale2) = parts_of(lora1), parts_of(lora2)
    factors, wanted = (a1, b1, a2, b2), Wanted()
    if torch.is_grad_enabled():
        fc1, fc2 = untracked_if_idle(experts, fc1), untracked_if_idle(experts, fc2)
        of_parameters = map(any_trains, (fc1.weights, fc1.biases, fc2.weights, fc2.biases))
        wanted = Wanted._make(
            [x.requires_grad, *of_parameters, probs.requires_grad, *trained(factors)]
        )
    if (wanted.w1 or wanted.lora1_a) and config.fp8 and not in_fp8:
        # In a model with FP8, EP overlap frees the rows of every layer, even of one in bf16.
        x = x.clone()
    with torch.cuda.device_of(x):
        call = _Call(
            precision=precisions.FP8 if in_fp8 else precisions.PLAIN,
            projections=(fc1, fc2),
            rows=schedule_sorted(counts, x.shape[0], x.device),
            activation=activation,
            wanted=wanted,
            scales=(scale1, scale2),
            may_cache=in_fp8 and not config.disable_parameter_transpose_cache,
        )
        parameters = *fc1.for_autograd(), *fc2.for_autograd()
        y: Tensor = _Experts.apply(call, x, probs, *factors, *parameters)
    return y


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, probs: Tensor, *others: Any) -> Tensor:
        (fc1, fc2), factors = call.projections, others[:_FACTORS]
        weights, biases = (fc1.located, fc2.located), (fc1.stacked_biases(), fc2.stacked_biases())
        families = _families(call, weights)
        first, second = _linears(call, families, weights, biases, factors, backward=False)
        y, kept = call.precision.passes.forward(
            x, probs, first, second, call.rows, call.activation, call.wanted
        )
        if kept:
            ctx.call, ctx.families, ctx.biases = call, families, (None, biases[1])
            ctx.versions = fc1.versions(), fc2.versions()
            ctx.save_for_backward(*factors, *kept)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        kept = list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()
        factors, kept = kept[:_FACTORS], kept[_FACTORS:]
        call: _Call = ctx.call
        fc1, fc2 = call.projections
        require_unchanged(fc1, ctx.versions[0])
        require_unchanged(fc2, ctx.versions[1])
        weights, families = (scattered(fc1.weights), scattered(fc2.weights)), ctx.families
        if (
            weights[0].places is not fc1.located.places
            or weights[1].places is not fc2.located.places
        ):
            families = _families(call, weights)  # they have moved, and may now be unaligned
        first, second = _linears(call, families, weights, ctx.biases, factors, backward=True)
        deliveries = partial(fc1.deliver, fc1), partial(fc2.deliver, fc2)
        found = call.precision.passes.backward(
            grad_y, kept, first, second, call.rows, call.activation, call.wanted, *deliveries
        )
        return None, found.x, found.weights, *found.factors, *found.fc1, *found.fc2


def _families(call: _Call, weights: Sequence[Scattered]) -> tuple[object, object]:
    fused = call.activation if isinstance(call.activation, Activation) else None
    return call.precision.family_for(weights[0], fused), call.precision.family_for(weights[1], None)


def _linears(
    call: _Call,
    families: Sequence[object],
    weights: Sequence[Scattered],
    biases: Sequence[Tensor | None],
    factors: Sequence[Tensor | None],
    backward: bool,
) -> list[Linear]:
    linears = []
    for index, projection in enumerate(call.projections):
        weight, quantized = weights[index], None
        if call.may_cache:
            quantized = weight_cache.cached(projection, weight, backward, quantize_weight)
        lora = lora_of(factors[2 * index], factors[2 * index + 1], call.scales[index])
        linears.append(Linear(families[index], weight, biases[index], lora, quantized))
    return linears
