"""The two linear layers of the experts, forward and backward: which kernels run, in which order.

A backward function returns the `wanted` ones among its gradients.
"""

from collections.abc import Sequence

from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import rowwise, tma
from moeconf_kernels.fused.interface import Family
from moeconf_kernels.fused.layout import empty_like_weight
from moeconf_kernels.fused.portable import launch as portable
from moeconf_kernels.fused.routing import AnyRouting, Routing


def fc1(
    family: Family,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    routing: Routing,
    activation: Activation | None,
    keep: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The pre-activation, if it is kept or there is no activation, and the activation."""
    b1 = None if b1 is None else b1.contiguous()
    if activation is None:
        return family.gemm(dense(x), w1, b1, routing, True), None
    return family.gemm_activation(dense(x), w1, b1, routing, activation, keep)


def fc1_backward(
    family: Family,
    grad_preact: Tensor,
    x: Tensor | None,
    w1: Tensor,
    routing: Routing,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients of x, w1 and b1."""
    for_x, for_w1, for_b1 = wanted
    grad_preact = dense(grad_preact)
    gradients = []
    if for_x:
        rows = family.gemm(grad_preact, w1.mT, None, routing, False)
        gradients.append(rowwise.combine(rows, routing, None))
        del rows  # before the weight's gradient is allocated
    if for_w1:
        assert x is not None
        gradients.append(empty_like_weight(w1))
        family.wgrad(dense(x), grad_preact, routing, gradients[-1].mT)
    if for_b1:  # a bias is a weight with one column, too narrow for any other family
        gradients.append(w1.new_empty(w1.shape[:2]))
        ones = w1.new_ones(routing.row_of_slot.shape[0], 1)
        portable.wgrad(ones, grad_preact, routing, gradients[-1][:, None])
    return gradients


def fc2(
    family: Family,
    activated: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    weights: Tensor,
    routing: Routing,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs."""
    b2 = None if b2 is None else b2.contiguous()
    rows = family.gemm(dense(activated), w2, b2, routing, False)
    return rowwise.combine(rows, routing, weights.contiguous())


def fc2_backward(
    family: Family,
    grad_y: Tensor,
    preact: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    weights: Tensor,
    routing: Routing,
    activation: Activation | None,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients of the pre-activation, w2, b2 and the routing weights."""
    for_preact, for_w2, for_b2, for_weights = wanted
    grad_y, weights = dense(grad_y), weights.contiguous()
    grad_preact, weighted, shares = family.gemm_dactivation(
        grad_y, w2.mT, dense(preact), weights, routing, activation
    )
    gradients = [grad_preact] if for_preact else []
    if for_w2:
        gradients.append(empty_like_weight(w2))
        family.wgrad(grad_y, weighted, routing, gradients[-1])
    if for_b2:
        gradients.append(w2.new_empty(w2.shape[:2]))
        factors = by_row(weights, routing).to(w2.dtype)
        portable.wgrad(grad_y, factors, routing, gradients[-1][:, :, None])
    if for_weights:
        if b2 is not None:
            shares[:, :1] += portable.gemm(grad_y, b2[:, None], None, routing, True)
        gradients.append(rowwise.sum_shares(shares, routing, weights.dtype))
    return gradients


def by_row(weights: Tensor, routing: AnyRouting) -> Tensor:
    """The routing weights as one column, in the order of the rows."""
    column = weights.view(-1, 1)
    return column if routing.slot_of_row is None else column[routing.slot_of_row]


def dense(rows: Tensor) -> Tensor:
    """Contiguous, and at an address that TMA can use."""
    rows = rows.contiguous()
    return rows.clone() if rows.data_ptr() % tma.ALIGNMENT else rows
