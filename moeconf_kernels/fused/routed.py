"""Both passes for tokens with a top-k choice of experts, on stacked weights, in any precision."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import sort
from moeconf_kernels.fused.fp8.operands import Weight
from moeconf_kernels.fused.passes import (
    Kept,
    Linear,
    Operands,
    Wanted,
    into_new_tensors,
    lora_of,
    weight_of,
)
from moeconf_kernels.fused.precisions import Precision
from moeconf_kernels.fused.routing import Routing
from moeconf_kernels.fused.scattered import AnyMatrices
from moeconf_kernels.lora import FlatLoRA, LoRA, flattened


class Call(NamedTuple):
    """All of a call that is no tensor."""

    precision: Precision
    families: tuple[object, object]
    """Those of fc1 and fc2."""
    activation: Activation
    wanted: Wanted
    scales: tuple[float, float]
    """Of the two adapters."""
    transposed: tuple[bool, bool]
    """Of the two adapters, where their factors are those of a `FlatLoRA`."""
    packings: tuple[str | None, str | None]
    """Of the two weights, as `weight_in_parts` gives them."""


def call_for(
    precision: Precision,
    w1: AnyMatrices,
    w2: AnyMatrices,
    activation: Activation,
    wanted: Wanted,
    scales: tuple[float, float] = (1.0, 1.0),
    transposed: tuple[bool, bool] = (False, False),
    packings: tuple[str | None, str | None] = (None, None),
) -> Call:
    families = precision.family_for(w1, activation), precision.family_for(w2, None)
    return Call(precision, families, activation, wanted, scales, transposed, packings)


def forward(
    call: Call, operands: Operands, expert_ids: Tensor, quantized: Sequence[Tensor]
) -> tuple[Tensor, Routing, Kept]:
    """`quantized` is empty, or holds the values and scales of w1 in FP8, and then of w2."""
    fc1, fc2 = _linears(call, operands, quantized, operands.x.dtype)
    routing = sort.sort_slots(expert_ids, operands.w1.shape[0])
    y, kept = call.precision.passes.forward(
        operands.x, operands.weights, fc1, fc2, routing, call.activation, call.wanted
    )
    return y, routing, kept


def backward(
    call: Call,
    grad_y: Tensor,
    operands: Operands,
    routing: Routing,
    kept: Kept,
    quantized: Sequence[Tensor],
) -> tuple[Tensor | None, ...]:
    """A gradient or None for each field of `Wanted`. `quantized` is as above, for the transposes.

    Of the operands it reads only what `for_backward` leaves.
    """
    (fc1, fc2), wanted = _linears(call, operands, quantized, grad_y.dtype), call.wanted
    deliver_fc1 = partial(into_new_tensors, fc1.weight, wanted.w1, wanted.b1)
    deliver_fc2 = partial(into_new_tensors, fc2.weight, wanted.w2, wanted.b2)
    found = call.precision.passes.backward(
        grad_y, kept, fc1, fc2, routing, call.activation, wanted, deliver_fc1, deliver_fc2
    )
    of_lora1 = _like_factors(found.factors[:2], operands.lora1_a, call.transposed[0])
    of_lora2 = _like_factors(found.factors[2:], operands.lora2_a, call.transposed[1])
    return found.x, *found.fc1, *found.fc2, found.weights, *of_lora1, *of_lora2


def for_backward(operands: Sequence[Any]) -> tuple[Any, ...]:
    """With None for b1, which it does not need, and for what the forward pass keeps itself."""
    _x, w1, _b1, w2, b2, _weights, *factors_and_scales = operands
    return None, w1, None, w2, b2, None, *factors_and_scales


def weights_of(
    operands: Operands, packings: tuple[str | None, str | None], dtype: torch.dtype
) -> tuple[AnyMatrices, AnyMatrices]:
    return (
        weight_of(operands.w1, operands.w1_scales, packings[0], dtype),
        weight_of(operands.w2, operands.w2_scales, packings[1], dtype),
    )


def _linears(
    call: Call, operands: Operands, quantized: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Linear, Linear]:
    w1, w2 = weights_of(operands, call.packings, dtype)
    copy1, copy2 = (Weight(*quantized[:2]), Weight(*quantized[2:])) if quantized else (None, None)
    experts, scales, transposed = operands.w1.shape[0], call.scales, call.transposed
    lora1 = _stacked(operands.lora1_a, operands.lora1_b, scales[0], experts, transposed[0])
    lora2 = _stacked(operands.lora2_a, operands.lora2_b, scales[1], experts, transposed[1])
    return (
        Linear(call.families[0], w1, operands.b1, lora1, copy1),
        Linear(call.families[1], w2, operands.b2, lora2, copy2),
    )


def _stacked(
    a: Tensor | None, b: Tensor | None, scale: float, experts: int, transposed: bool
) -> LoRA | None:
    if a is not None and b is not None and a.dim() == 2:
        return FlatLoRA(a, b, scale, experts, transposed).stacked()
    return lora_of(a, b, scale)


def _like_factors(
    gradients: Sequence[Tensor | None], a: Tensor | None, transposed: bool
) -> Sequence[Tensor | None]:
    """An adapter's two gradients, flat if its factors came so."""
    if a is None or a.dim() == 3:
        return gradients
    of_a, of_b = gradients
    return (
        None if of_a is None else flattened(of_a, is_a=True, transposed=transposed),
        None if of_b is None else flattened(of_b, is_a=False, transposed=transposed),
    )
