"""The two halves of each pass: which kernels run, in which order."""

from collections.abc import Sequence

import torch

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import rowwise, steps
from moeconf_kernels.fused.layout import empty_like_weight
from moeconf_kernels.fused.routing import Routing


def expand(
    x: torch.Tensor,
    w1: torch.Tensor,
    b1: torch.Tensor | None,
    routing: Routing,
    activation: Activation | None,
    hidden: torch.Tensor,
    activated: torch.Tensor,
) -> None:
    outputs = [rows if rows.shape[1] else None for rows in (hidden, activated)]
    steps.activated_product(x.contiguous(), w1, _dense(b1), routing, activation, *outputs)


def expand_backward(
    grad_hidden: torch.Tensor,
    x: torch.Tensor | None,
    w1: torch.Tensor,
    routing: Routing,
    wanted: Sequence[bool],
) -> list[torch.Tensor]:
    for_x, for_w1, for_b1 = wanted
    grad_hidden = grad_hidden.contiguous()
    gradients = []
    if for_x:
        rows = steps.product(grad_hidden, w1.mT, None, routing, gather=False)
        gradients.append(rowwise.combine(rows, routing, None))
        del rows  # before the weight's gradient is allocated
    if for_w1:
        assert x is not None
        gradients.append(empty_like_weight(w1))
        steps.weight_gradient(x.contiguous(), grad_hidden, routing, gradients[-1].mT)
    if for_b1:
        gradients.append(w1.new_empty(w1.shape[:2]))
        ones = w1.new_ones(routing.row_of_slot.shape[0], 1)
        steps.weight_gradient(ones, grad_hidden, routing, gradients[-1][:, None])
    return gradients


def contract(
    activated: torch.Tensor,
    w2: torch.Tensor,
    b2: torch.Tensor | None,
    weights: torch.Tensor,
    routing: Routing,
) -> torch.Tensor:
    rows = steps.product(activated.contiguous(), w2, _dense(b2), routing, gather=False)
    return rowwise.combine(rows, routing, weights.contiguous())


def contract_backward(
    grad_y: torch.Tensor,
    hidden: torch.Tensor,
    w2: torch.Tensor,
    b2: torch.Tensor | None,
    weights: torch.Tensor,
    routing: Routing,
    activation: Activation | None,
    wanted: Sequence[bool],
) -> list[torch.Tensor]:
    for_hidden, for_w2, for_b2, for_weights = wanted
    grad_y, weights = grad_y.contiguous(), weights.contiguous()
    grad_hidden, weighted, shares = steps.hidden_gradient(
        grad_y, w2, hidden.contiguous(), weights, routing, activation
    )
    gradients = [grad_hidden] if for_hidden else []
    if for_w2:
        gradients.append(empty_like_weight(w2))
        steps.weight_gradient(grad_y, weighted, routing, gradients[-1])
    if for_b2:
        gradients.append(w2.new_empty(w2.shape[:2]))
        by_row = weights.view(-1, 1)[routing.slot_of_row].to(w2.dtype)
        steps.weight_gradient(grad_y, by_row, routing, gradients[-1][:, :, None])
    if for_weights:
        if b2 is not None:
            shares[:, :1] += steps.product(grad_y, b2[:, None], None, routing, gather=True)
        gradients.append(rowwise.sum_shares(shares, routing, weights.dtype))
    return gradients


def _dense(bias: torch.Tensor | None) -> torch.Tensor | None:
    return None if bias is None else bias.contiguous()
