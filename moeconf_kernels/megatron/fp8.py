"""The autograd function of the experts in FP8."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.fp8 import mlp
from moeconf_kernels.fused.fp8.families import family_for
from moeconf_kernels.fused.fp8.operands import Squares
from moeconf_kernels.fused.fp8.quantize import quantize_weight
from moeconf_kernels.fused.presorted import cleared
from moeconf_kernels.fused.routing import SortedRows
from moeconf_kernels.fused.scattered import scattered
from moeconf_kernels.megatron import weight_cache
from moeconf_kernels.megatron.projection import Projection, any_trains, require_unchanged


class Call(NamedTuple):
    fc1: Projection
    fc2: Projection
    rows: SortedRows
    activation: Activation
    may_cache: bool

    def linear(self, projection: Projection, backward: bool) -> mlp.Linear:
        weight = scattered(projection.weights) if backward else projection.located
        ready = None
        if self.may_cache:
            ready = weight_cache.cached(projection, weight, backward, quantize_weight)
        return mlp.Linear(family_for(weight.device), weight, projection.stacked_biases(), ready)


class Experts(Function):
    @staticmethod
    def forward(ctx: Any, call: Call, keep: bool, x: Tensor, probs: Tensor, *_: Tensor) -> Tensor:
        fc1, fc2, rows, activation, _may_cache = call
        first, second = call.linear(fc1, backward=False), call.linear(fc2, backward=False)
        y, preact = mlp.forward(x, probs, first, second, rows, activation, keep)
        if keep:
            # Megatron counts on the rows being kept quantized, and under EP overlap frees them.
            for_wgrad = mlp.transposed_input(x, rows) if any_trains(fc1.weights) else ()
            ctx.call, ctx.versions = call, (fc1.versions(), fc2.versions())
            ctx.save_for_backward(preact, probs, *for_wgrad)
        return cleared(y, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        preact, probs, *for_wgrad = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        fc1, fc2, rows, activation, _may_cache = call = ctx.call
        require_unchanged(fc1, ctx.versions[0])
        require_unchanged(fc2, ctx.versions[1])
        first, second = call.linear(fc1, backward=True), call.linear(fc2, backward=True)
        wanted = mlp.Wanted(
            x=ctx.needs_input_grad[2],
            w1=any_trains(fc1.weights),
            b1=any_trains(fc1.biases),
            w2=any_trains(fc2.weights),
            b2=any_trains(fc2.biases),
            weights=True,
        )

        grad_preact, shares, wgrad = mlp.fc2_backward(
            grad_y, preact, probs, second, rows, activation, wanted
        )
        of_fc2 = fc2.deliver(fc2, wgrad)
        del preact, wgrad  # before the rows' gradient is allocated
        grad_x = grad_preact.for_x and cleared(first.dgrad(grad_preact.for_x, rows), rows)
        transposed = Squares(*for_wgrad) if for_wgrad else None
        of_fc1 = fc1.deliver(fc1, mlp.fc1_wgrad(grad_preact, transposed, first, rows))
        return None, None, grad_x, cleared(shares, rows).sum(1).to(probs.dtype), *of_fc1, *of_fc2
