"""Both passes for tokens with a top-k choice of experts, from the sort to the sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import rowwise, sort
from moeconf_kernels.fused.fp8 import mlp
from moeconf_kernels.fused.fp8.families import family_for
from moeconf_kernels.fused.fp8.mlp import Linear, Wanted, Wgrad
from moeconf_kernels.fused.fp8.operands import Weight
from moeconf_kernels.fused.layout import Operands, empty_like_weight
from moeconf_kernels.fused.routing import Routing


def forward(
    operands: Operands, ready: Sequence[Tensor], activation: Activation, keep: bool
) -> tuple[Tensor, Tensor | None, Routing]:
    """The output, and the pre-activation if it is to be kept.

    `ready` is empty, or holds the values and scales of w1, then of w2.
    """
    x, w1, b1, w2, b2, weights, expert_ids = operands
    with torch.cuda.device_of(x):
        fc1, fc2 = _layers(w1, b1, w2, b2, ready)
        routing = sort.sort_slots(expert_ids, w1.shape[0])
        rows, preact = mlp.forward(x, weights, fc1, fc2, routing, activation, keep)
        return rowwise.combine(rows, routing, None), preact, routing


def backward(
    grad_y: Tensor,
    kept: list[Any],
    ready: Sequence[Tensor],
    routing: Routing,
    activation: Activation,
    asked: Sequence[bool],
) -> list[Tensor]:
    """The `asked` ones among the gradients of x, w1, b1, w2, b2 and the routing weights.

    `ready` is as above, for the transposes. It empties `kept`, so that the pre-activation's memory
    can serve the gradients.
    """
    x, w1, w2, b2, weights, preact = kept
    kept.clear()
    wanted = Wanted(*asked)
    with torch.cuda.device_of(grad_y):
        fc1, fc2 = _layers(w1, None, w2, b2, ready)
        grad_preact, shares, wgrad = mlp.fc2_backward(
            grad_y, preact, weights, fc2, routing, activation, wanted
        )
        del preact
        of_fc2, of_x = _of_parameters(wgrad, w2), []
        del wgrad
        if grad_preact.for_x is not None:
            of_x.append(rowwise.combine(fc1.dgrad(grad_preact.for_x, routing), routing, None))
            grad_preact = grad_preact._replace(for_x=None)
        transposed = mlp.transposed_input(x, routing) if wanted.w1 else None
        of_fc1 = _of_parameters(mlp.fc1_wgrad(grad_preact, transposed, fc1, routing), w1)
        of_weights = [rowwise.sum_shares(shares, routing, weights.dtype)] if wanted.weights else []
    return of_x + of_fc1 + of_fc2 + of_weights


def _layers(
    w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, ready: Sequence[Tensor]
) -> tuple[Linear, Linear]:
    family = family_for(w1.device)
    first, second = (Weight(*ready[:2]), Weight(*ready[2:])) if ready else (None, None)
    return Linear(family, w1, b1, first), Linear(family, w2, b2, second)


def _of_parameters(wgrad: Wgrad, weight: Tensor) -> list[Tensor]:
    gradients = []
    if wgrad.for_weight is not None:
        gradients.append(empty_like_weight(weight))
        wgrad.of_weight(gradients[-1], False)
    if wgrad.for_bias is not None:
        gradients.append(weight.new_empty(weight.shape[:2]))
        wgrad.of_bias(gradients[-1][:, :, None], False)
    return gradients
