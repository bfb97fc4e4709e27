"""Both passes in the weights' own dtype: which kernels run, in which order.

`forward` and `backward` are those of `passes.Passes`. The operators of `ops` run their halves.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import rowwise
from moeconf_kernels.fused.interface import Family, LowRank
from moeconf_kernels.fused.lora import launch as adapters
from moeconf_kernels.fused.lora.launch import Product
from moeconf_kernels.fused.passes import Deliver, Gradients, Kept, Linear, Wanted, parts_of
from moeconf_kernels.fused.portable import launch as portable
from moeconf_kernels.fused.routing import AnyRouting, gathers
from moeconf_kernels.fused.rowwise import dense
from moeconf_kernels.fused.scattered import Matrices
from moeconf_kernels.lora import LoRA

Products = list[Product | None]
"""For an adapter's a and b, where their gradients are wanted."""
_MOST_FOR_ADAPTERS = 0.5
"""Packed factors are kept only while the adapters keep at most this share of the pre-activation."""


class Fc1Wgrad(NamedTuple):
    family: Family
    routing: AnyRouting
    grad_preact: Tensor
    x: Tensor | None

    def of_weight(self, out: Matrices, accumulate: bool) -> None:
        assert self.x is not None
        if gathers(self.routing):  # only the first operand can be gathered
            self.family.wgrad(self.x, self.grad_preact, self.routing, out.mT, accumulate)
        else:
            self.family.wgrad(self.grad_preact, self.x, self.routing, out, accumulate)

    def of_bias(self, out: Matrices, accumulate: bool) -> None:
        """A bias is a weight with one column, too narrow for any other family."""
        ones = self.grad_preact.new_ones(self.routing.rows // self.routing.top_k, 1)
        self._replace(family=portable, x=ones).of_weight(out, accumulate)


class Fc2Wgrad(NamedTuple):
    family: Family
    routing: AnyRouting
    grad_y: Tensor
    weighted: Tensor
    """The activation times the routing weights."""
    weights: Tensor

    def of_weight(self, out: Matrices, accumulate: bool) -> None:
        self.family.wgrad(self.grad_y, self.weighted, self.routing, out, accumulate)

    def of_bias(self, out: Matrices, accumulate: bool) -> None:
        column = rowwise.by_row(self.weights, self.routing).to(self.grad_y.dtype)
        portable.wgrad(self.grad_y, column, self.routing, out, accumulate)


def forward(
    x: Tensor,
    weights: Tensor,
    fc1: Linear,
    fc2: Linear,
    routing: AnyRouting,
    activation: Callable[[Tensor], Tensor],
    wanted: Wanted,
) -> tuple[Tensor, Kept]:
    """Only an `Activation` is fused. Another function must have no parameters."""
    keep = any(wanted)
    packed1, packed2 = adapters.pack(fc1, fc2)
    fused = activation if isinstance(activation, Activation) else None
    preact, activated, projected1 = fc1_forward(x, fc1, packed1, routing, fused, keep)
    if activated is None:
        assert preact is not None
        activated = activation(preact).to(x.dtype)
    y, projected2 = fc2_forward(activated, weights, fc2, packed2, routing, wanted.lora2_b)
    if not keep:
        return y, []
    x_if_needed = x if wanted.w1 or wanted.lora1_a else None
    kept = [x_if_needed, weights, preact, projected1 if wanted.lora1_b else None, projected2]
    if packed1 or packed2:
        factors = *parts_of(packed1)[:2], *parts_of(packed2)[:2]
        if _bytes_of(*factors, projected1, projected2) <= _MOST_FOR_ADAPTERS * _bytes_of(preact):
            kept += factors
    return y, kept


def _bytes_of(*tensors: Tensor | None) -> int:
    return sum([tensor.nbytes for tensor in tensors if tensor is not None])


def backward(
    grad_y: Tensor,
    kept: Kept,
    fc1: Linear,
    fc2: Linear,
    routing: AnyRouting,
    activation: Callable[[Tensor], Tensor],
    wanted: Wanted,
    deliver_fc1: Deliver,
    deliver_fc2: Deliver,
) -> Gradients:
    x, weights, preact, projected1, projected2, *factors = kept
    kept.clear()
    if factors:  # packing them again does nothing, unless a hook has changed their strides
        packed1, packed2 = adapters.pack(_with(fc1, *factors[:2]), _with(fc2, *factors[2:]))
    else:
        packed1, packed2 = adapters.pack(fc1, fc2)
    fused = activation if isinstance(activation, Activation) else None
    fc2_input = preact
    if fused is None:
        preact = preact.detach().requires_grad_()
        with torch.enable_grad():
            fc2_input = activation(preact).to(preact.dtype)
    grad_preact, grad_weights, wgrad2, products2 = fc2_backward(
        grad_y, fc2_input, projected2, weights, fc2, packed2, routing, fused, wanted
    )
    if fused is None:
        (grad_preact,) = torch.autograd.grad(fc2_input, preact, grad_preact)
    of_fc2 = deliver_fc2(wgrad2)
    del preact, fc2_input, wgrad2

    low_rank, wgrad1, products1 = fc1_backward(
        grad_preact, x, projected1, fc1, packed1, routing, wanted
    )
    of_factors = adapters.gradients(products1 + products2, routing)
    del products2  # they hold the activation, whose memory can serve the rows' gradient
    grad_x = fc1_dgrad(wgrad1.grad_preact, fc1, low_rank, routing) if wanted.x else None
    return Gradients(grad_x, deliver_fc1(wgrad1), of_fc2, grad_weights, of_factors)


def _with(linear: Linear, a: Tensor, b: Tensor) -> Linear:
    if linear.lora is None:
        return linear
    return Linear(linear.family, linear.weight, linear.bias, LoRA(a, b, linear.lora.scale))


def fc1_forward(
    x: Tensor,
    fc1: Linear,
    packed: LoRA | None,
    routing: AnyRouting,
    activation: Activation | None,
    keep: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The pre-activation if it is kept or there is no activation, the activation, and the rows
    projected to the adapter's rank."""
    x, bias = dense(x), None if fc1.bias is None else fc1.bias.contiguous()
    projected = low_rank = None
    if packed is not None:
        projected, _ = adapters.project(x, True, packed.a, packed.scale, routing)
        low_rank = LowRank(projected, packed.b)
    if activation is None:
        preact = fc1.family.gemm(x, fc1.weight, bias, routing, gathers(routing), None, low_rank)
        return preact, None, projected
    preact, activated = fc1.family.gemm_activation(
        x, fc1.weight, bias, routing, activation, keep, low_rank
    )
    return preact, activated, projected


def fc2_forward(
    activated: Tensor,
    weights: Tensor,
    fc2: Linear,
    packed: LoRA | None,
    routing: AnyRouting,
    for_lora_b: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output, and for the gradient of the adapter's b its input times the routing weights."""
    activated, weights = dense(activated), weights.contiguous()
    bias = None if fc2.bias is None else fc2.bias.contiguous()
    weighted = low_rank = None
    if packed is not None:
        projected, weighted = adapters.project(
            activated, False, packed.a, packed.scale, routing, weights if for_lora_b else None
        )
        low_rank = LowRank(projected, packed.b)
    # The routing weights apply in whichever kernel comes last.
    in_gemm, in_sum = (None, weights) if gathers(routing) else (weights, None)
    rows = fc2.family.gemm(activated, fc2.weight, bias, routing, False, in_gemm, low_rank)
    return rowwise.to_tokens(rows, routing, in_sum), weighted


def fc2_backward(
    grad_y: Tensor,
    preact: Tensor,
    projected: Tensor | None,
    weights: Tensor,
    fc2: Linear,
    packed: LoRA | None,
    routing: AnyRouting,
    activation: Activation | None,
    wanted: Wanted,
) -> tuple[Tensor, Tensor | None, Fc2Wgrad, Products]:
    """The gradients of the pre-activation and of the routing weights, and what is left to do."""
    grad_y, weights = dense(grad_y), weights.contiguous()
    low_rank = _going_back(grad_y, True, packed, routing)
    grad_preact, weighted, shares = fc2.family.gemm_dactivation(
        grad_y, fc2.weight.mT, dense(preact), weights, routing, activation, low_rank
    )
    grad_weights = None
    if wanted.weights:
        grad_weights = weights_gradient(shares, grad_y, fc2.bias, routing, weights.dtype)
    products: Products = [None, None]
    if fc2.lora is not None and low_rank is not None:
        if wanted.lora2_a:
            products[0] = Product(fc2.lora.a, True, weighted, False, low_rank.rows)
        if wanted.lora2_b:
            assert projected is not None
            products[1] = Product(fc2.lora.b, False, grad_y, True, dense(projected))
    wgrad = Fc2Wgrad(fc2.family, routing, grad_y, weighted, weights)
    return grad_preact, grad_weights, wgrad, products


def weights_gradient(
    shares: Tensor, grad_y: Tensor, b2: Tensor | None, routing: AnyRouting, dtype: torch.dtype
) -> Tensor:
    """The routing weights' gradient: the `shares` of fc2's weight, and that of its bias."""
    if b2 is not None:
        shares[:, :1] += portable.gemm(grad_y, b2[:, None], None, routing, gathers(routing))
    return rowwise.sum_shares(shares, routing, dtype)


def fc1_backward(
    grad_preact: Tensor,
    x: Tensor | None,
    projected: Tensor | None,
    fc1: Linear,
    packed: LoRA | None,
    routing: AnyRouting,
    wanted: Wanted,
) -> tuple[LowRank | None, Fc1Wgrad, Products]:
    """The adapter's term for `fc1_dgrad`, and what is left to do for the parameters."""
    grad_preact, x = dense(grad_preact), None if x is None else dense(x)
    low_rank = None
    if wanted.x or wanted.lora1_a:
        low_rank = _going_back(grad_preact, False, packed, routing)
    products: Products = [None, None]
    if fc1.lora is not None:
        if wanted.lora1_a:
            assert x is not None
            assert low_rank is not None
            products[0] = Product(fc1.lora.a, True, x, True, low_rank.rows)
        if wanted.lora1_b:
            assert projected is not None
            products[1] = Product(fc1.lora.b, False, grad_preact, False, dense(projected))
    return low_rank, Fc1Wgrad(fc1.family, routing, grad_preact, x), products


def fc1_dgrad(
    grad_preact: Tensor, fc1: Linear, low_rank: LowRank | None, routing: AnyRouting
) -> Tensor:
    rows = fc1.family.gemm(grad_preact, fc1.weight.mT, None, routing, False, None, low_rank)
    return rowwise.to_tokens(rows, routing, None)


def _going_back(
    grad: Tensor, by_token: bool, packed: LoRA | None, routing: AnyRouting
) -> LowRank | None:
    """An adapter's term in a dgrad."""
    if packed is None:
        return None
    projected, _ = adapters.project(grad, by_token, packed.b.mT, packed.scale, routing)
    return LowRank(projected, packed.a.mT)
