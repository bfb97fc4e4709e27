"""The experts on rows that arrive sorted: nothing is sorted, gathered or combined.

Row i of the output is `probs[i] * expert(x[i])`. The caller joins autograd, and decides where the
weights' gradients go, and when.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import rowwise
from moeconf_kernels.fused.interface import Family
from moeconf_kernels.fused.mlp import dense
from moeconf_kernels.fused.portable import launch as portable
from moeconf_kernels.fused.routing import SortedRows
from moeconf_kernels.fused.scattered import Matrices


class Linear(NamedTuple):
    """One of the experts' two layers."""

    family: Family
    weight: Matrices
    bias: Tensor | None
    """[experts, columns]"""


class Wgrad(NamedTuple):
    """What is left to do for one layer's parameters. Its operands stay alive with it."""

    family: Family
    grad_output: Tensor
    input: Tensor
    probs: Tensor | None
    """The factor on each row's bias. `input` has it already."""
    rows: SortedRows

    def of_weight(self, out: Matrices, accumulate: bool) -> None:
        self.family.wgrad(self.grad_output, self.input, self.rows, out, accumulate)

    def of_bias(self, out: Matrices, accumulate: bool) -> None:
        """A bias is a weight with one column, too narrow for any other family."""
        column = self.input.new_ones(self.rows.rows) if self.probs is None else self.probs
        column = column.to(self.input.dtype)[:, None]
        portable.wgrad(self.grad_output, column, self.rows, out, accumulate)


def forward(
    x: Tensor,
    probs: Tensor,
    fc1: Linear,
    fc2: Linear,
    rows: SortedRows,
    activation: Callable[[Tensor], Tensor],
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the pre-activation if it is to be kept. Only an `Activation` is fused."""
    x, preact = dense(x), None
    if isinstance(activation, Activation):
        preact, activated = fc1.family.gemm_activation(
            x, fc1.weight, fc1.bias, rows, activation, keep
        )
    else:
        preact = fc1.family.gemm(x, fc1.weight, fc1.bias, rows, False)
        activated = dense(activation(preact).to(x.dtype))
    y = fc2.family.gemm(activated, fc2.weight, fc2.bias, rows, False, probs.contiguous())
    return cleared(y, rows), preact if keep else None


def fc2_backward(
    grad_y: Tensor,
    preact: Tensor,
    probs: Tensor,
    fc2: Linear,
    rows: SortedRows,
    activation: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor, Wgrad]:
    """The gradients of the pre-activation and of `probs`."""
    grad_y, probs, family = dense(grad_y), probs.contiguous(), fc2.family
    if isinstance(activation, Activation):
        grad_preact, weighted, shares = family.gemm_dactivation(
            grad_y, fc2.weight.mT, dense(preact), probs, rows, activation
        )
    else:
        with torch.enable_grad():
            preact = preact.detach().requires_grad_()
            activated = activation(preact).to(preact.dtype)
        grad_activated, weighted, shares = family.gemm_dactivation(
            grad_y, fc2.weight.mT, dense(activated.detach()), probs, rows, None
        )
        grad_preact = dense(torch.autograd.grad(activated, preact, grad_activated)[0])
    if fc2.bias is not None:
        shares[:, :1] += portable.gemm(grad_y, fc2.bias[:, None], None, rows, False)
    grad_probs = cleared(shares, rows).sum(1).to(probs.dtype)
    return grad_preact, grad_probs, Wgrad(family, grad_y, weighted, probs, rows)


def fc1_backward(
    grad_preact: Tensor, x: Tensor, fc1: Linear, rows: SortedRows, for_x: bool
) -> tuple[Tensor | None, Wgrad]:
    grad_x = None
    if for_x:
        grad_x = cleared(fc1.family.gemm(grad_preact, fc1.weight.mT, None, rows, False), rows)
    return grad_x, Wgrad(fc1.family, grad_preact, dense(x), None, rows)


def cleared(result: Tensor, rows: SortedRows) -> Tensor:
    if not rows.all_routed:
        rowwise.clear_unrouted(result, rows)
    return result
