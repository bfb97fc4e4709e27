"""Both passes in FP8: which kernels run, in which order. Rows may arrive sorted or not."""

from typing import NamedTuple

from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.fp8.activation import GradPreact, differentiate, weighted_activation
from moeconf_kernels.fused.fp8.interface import Family
from moeconf_kernels.fused.fp8.operands import Squares, Weight
from moeconf_kernels.fused.fp8.quantize import quantize_tokens, quantize_weight
from moeconf_kernels.fused.mlp import by_row, dense
from moeconf_kernels.fused.portable import launch as unquantized
from moeconf_kernels.fused.routing import AnyRouting, gathers
from moeconf_kernels.fused.scattered import Matrices


class Linear(NamedTuple):
    """One of the experts' two layers, for one pass."""

    family: Family
    weight: Matrices
    bias: Tensor | None
    ready: Weight | None
    """The weight quantized beforehand; for the backward pass, its transpose."""

    def forward(self, rows: Squares, factors: Tensor | None, routing: AnyRouting) -> Tensor:
        weight = self.ready or quantize_weight(self.weight)
        bias = None if self.bias is None else self.bias.contiguous()
        return self.family.gemm(rows, weight, bias, factors, routing, self.weight.dtype)

    def dgrad(self, rows: Squares, routing: AnyRouting) -> Tensor:
        weight = self.ready or quantize_weight(self.weight.mT)
        return self.family.gemm(rows, weight, None, None, routing, self.weight.dtype)


class Wanted(NamedTuple):
    """The gradients that are asked for."""

    x: bool
    w1: bool
    b1: bool
    w2: bool
    b2: bool
    weights: bool


class Wgrad(NamedTuple):
    """What is left to do for one layer's parameters. It holds the operands of the wanted ones."""

    family: Family
    rows: AnyRouting
    for_weight: tuple[Squares, Squares] | None
    for_bias: tuple[Tensor, Tensor] | None
    """With a row for each token, and one for each row. One of them has a single column."""

    def of_weight(self, out: Matrices, accumulate: bool) -> None:
        assert self.for_weight is not None
        self.family.wgrad(*self.for_weight, self.rows, out, accumulate)

    def of_bias(self, out: Matrices, accumulate: bool) -> None:
        """`out` is [experts, columns, 1]. As in Transformer Engine, nothing is quantized for it."""
        assert self.for_bias is not None
        is_row = self.for_bias[0].shape[1] == 1
        unquantized.wgrad(*self.for_bias, self.rows, out.mT if is_row else out, accumulate)


def forward(
    x: Tensor,
    weights: Tensor,
    fc1: Linear,
    fc2: Linear,
    routing: AnyRouting,
    activation: Activation,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    """Each row's output times its routing weight, and the pre-activation if it is to be kept."""
    rows = quantize_tokens(dense(x), routing, rows=True, transposed=False)[0]
    weights = weights.contiguous()
    assert rows is not None
    preact = fc1.forward(rows, None, routing)
    del rows
    rows, kept = weighted_activation(preact, weights, routing, activation), preact if keep else None
    del preact
    return fc2.forward(rows, None if fc2.bias is None else by_row(weights, routing), routing), kept


def fc2_backward(
    grad_y: Tensor,
    preact: Tensor,
    weights: Tensor,
    fc2: Linear,
    routing: AnyRouting,
    activation: Activation,
    wanted: Wanted,
) -> tuple[GradPreact, Tensor, Wgrad]:
    """The pre-activation's gradient, and float32 shares of that of each row's routing weight."""
    grad_y, weights = dense(grad_y), weights.contiguous()
    rows, transposed = quantize_tokens(grad_y, routing, rows=True, transposed=wanted.w2)
    assert rows is not None
    grad_weighted = fc2.dgrad(rows, routing)
    del rows
    grad_preact, weighted, shares = differentiate(
        grad_weighted, dense(preact), weights, routing, activation, wanted[:4]
    )
    if fc2.bias is not None and wanted.weights:
        bias = fc2.bias[:, None]
        shares[:, :1] += unquantized.gemm(grad_y, bias, None, routing, gathers(routing))
    for_weight = (transposed, weighted) if transposed and weighted else None
    for_bias = (grad_y, by_row(weights, routing).to(grad_y.dtype)) if wanted.b2 else None
    return grad_preact, shares, Wgrad(fc2.family, routing, for_weight, for_bias)


def transposed_input(x: Tensor, routing: AnyRouting) -> Squares:
    """The input as fc1's wgrad reads it."""
    transposed = quantize_tokens(dense(x), routing, rows=False, transposed=True)[1]
    assert transposed is not None
    return transposed


def fc1_wgrad(
    grad_preact: GradPreact, transposed: Squares | None, fc1: Linear, routing: AnyRouting
) -> Wgrad:
    """`transposed` is `transposed_input`, if the weight's gradient is wanted."""
    for_weight = for_bias = None
    if grad_preact.for_weight is not None:
        assert transposed is not None
        for_weight = grad_preact.for_weight, transposed
    if grad_preact.for_bias is not None:
        ones = grad_preact.for_bias.new_ones(routing.rows // routing.top_k, 1)
        for_bias = ones, grad_preact.for_bias
    return Wgrad(fc1.family, routing, for_weight, for_bias)
