"""Both passes in FP8: which kernels run, in which order. They are those of `passes.Passes`."""

from typing import NamedTuple

from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import rowwise
from moeconf_kernels.fused.fp8.activation import GradPreact, differentiate, weighted_activation
from moeconf_kernels.fused.fp8.interface import Family
from moeconf_kernels.fused.fp8.operands import Squares
from moeconf_kernels.fused.fp8.quantize import quantize_tokens, quantize_weight
from moeconf_kernels.fused.mlp import weights_gradient
from moeconf_kernels.fused.passes import Deliver, Gradients, Kept, Linear, Wanted
from moeconf_kernels.fused.portable import launch as unquantized
from moeconf_kernels.fused.routing import AnyRouting, gathers
from moeconf_kernels.fused.rowwise import by_row, dense
from moeconf_kernels.fused.scattered import Matrices
from moeconf_kernels.packed.matrices import PackedMatrices

_NO_ADAPTERS = (None,) * 4


class Wgrad(NamedTuple):
    """It holds the operands of the wanted gradients."""

    family: Family
    rows: AnyRouting
    for_weight: tuple[Squares, Squares] | None
    for_bias: tuple[Tensor, Tensor] | None
    """With a row for each token, and one for each row. One of them has a single column."""

    def of_weight(self, out: Matrices, accumulate: bool) -> None:
        assert self.for_weight is not None
        self.family.wgrad(*self.for_weight, self.rows, out, accumulate)

    def of_bias(self, out: Matrices, accumulate: bool) -> None:
        """As in Transformer Engine, nothing is quantized for it."""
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
    wanted: Wanted,
) -> tuple[Tensor, Kept]:
    squares = quantize_tokens(dense(x), routing, rows=True, transposed=False)[0]
    assert squares is not None
    preact = _gemm(squares, fc1, None, routing)
    del squares
    kept = [None, weights, preact, None, None] if any(wanted) else []
    weights = weights.contiguous()
    squares = weighted_activation(preact, weights, routing, activation)
    del preact
    rows = _gemm(squares, fc2, None if fc2.bias is None else by_row(weights, routing), routing)
    del squares
    if wanted.w1 and gathers(routing):  # the tokens are smaller than their rows
        kept[0] = x
    elif wanted.w1:  # Megatron counts on sorted rows being kept quantized, and may free them
        kept[3:] = _transposed_input(x, routing)
    return rowwise.to_tokens(rows, routing, None), kept


def backward(
    grad_y: Tensor,
    kept: Kept,
    fc1: Linear,
    fc2: Linear,
    routing: AnyRouting,
    activation: Activation,
    wanted: Wanted,
    deliver_fc1: Deliver,
    deliver_fc2: Deliver,
) -> Gradients:
    x, weights, preact, *quantized_x = kept
    kept.clear()
    grad_preact, grad_weights, wgrad = _fc2_backward(
        dense(grad_y), preact, weights.contiguous(), fc2, routing, activation, wanted
    )
    del preact
    of_fc2 = deliver_fc2(wgrad)
    del wgrad

    grad_x = for_weight = for_bias = None
    if grad_preact.for_x is not None:
        grad_x = rowwise.to_tokens(_dgrad(grad_preact.for_x, fc1, routing), routing, None)
        grad_preact = grad_preact._replace(for_x=None)
    if grad_preact.for_weight is not None:
        transposed = Squares(*quantized_x) if x is None else _transposed_input(x, routing)
        for_weight = grad_preact.for_weight, transposed
    if grad_preact.for_bias is not None:
        ones = grad_preact.for_bias.new_ones(routing.rows // routing.top_k, 1)
        for_bias = ones, grad_preact.for_bias
    of_fc1 = deliver_fc1(Wgrad(fc1.family, routing, for_weight, for_bias))
    return Gradients(grad_x, of_fc1, of_fc2, grad_weights, _NO_ADAPTERS)


def _fc2_backward(
    grad_y: Tensor,
    preact: Tensor,
    weights: Tensor,
    fc2: Linear,
    routing: AnyRouting,
    activation: Activation,
    wanted: Wanted,
) -> tuple[GradPreact, Tensor | None, Wgrad]:
    """The gradients of the pre-activation and of the routing weights, and what is left to do."""
    squares, transposed = quantize_tokens(grad_y, routing, rows=True, transposed=wanted.w2)
    assert squares is not None
    grad_weighted = _dgrad(squares, fc2, routing)
    del squares
    grad_preact, weighted, shares = differentiate(
        grad_weighted, dense(preact), weights, routing, activation, wanted[:4]
    )
    grad_weights = None
    if wanted.weights:
        grad_weights = weights_gradient(shares, grad_y, fc2.bias, routing, weights.dtype)
    for_weight = (transposed, weighted) if transposed and weighted else None
    for_bias = (grad_y, by_row(weights, routing).to(grad_y.dtype)) if wanted.b2 else None
    return grad_preact, grad_weights, Wgrad(fc2.family, routing, for_weight, for_bias)


def _gemm(rows: Squares, linear: Linear, factors: Tensor | None, routing: AnyRouting) -> Tensor:
    weight = linear.quantized or quantize_weight(_unpacked(linear))
    bias = None if linear.bias is None else linear.bias.contiguous()
    return linear.family.gemm(rows, weight, bias, factors, routing, linear.weight.dtype)


def _dgrad(rows: Squares, linear: Linear, routing: AnyRouting) -> Tensor:
    weight = linear.quantized or quantize_weight(_unpacked(linear).mT)
    return linear.family.gemm(rows, weight, None, None, routing, linear.weight.dtype)


def _transposed_input(x: Tensor, routing: AnyRouting) -> Squares:
    """The input as fc1's wgrad reads it."""
    transposed = quantize_tokens(dense(x), routing, rows=False, transposed=True)[1]
    assert transposed is not None
    return transposed


def _unpacked(linear: Linear) -> Matrices:
    assert not isinstance(linear.weight, PackedMatrices)  # `fused_experts` has refused it
    return linear.weight
