"""The experts in FP8: their quantized weights, and their autograd function."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.fp8 import mlp
from moeconf_kernels.fused.fp8.families import family_for
from moeconf_kernels.fused.fp8.operands import QuantizedExperts, Weight
from moeconf_kernels.fused.fp8.quantize import quantize_weight
from moeconf_kernels.fused.presorted import cleared
from moeconf_kernels.fused.routing import SortedRows
from moeconf_kernels.fused.scattered import scattered
from moeconf_kernels.megatron.linear import Parameters


class Call(NamedTuple):
    fc1: Parameters
    fc2: Parameters
    rows: SortedRows
    activation: Activation
    quantized: QuantizedExperts | None


def quantize(fc1: Parameters, fc2: Parameters) -> QuantizedExperts:
    w1, w2 = scattered(fc1.weights), scattered(fc2.weights)
    return QuantizedExperts(*map(quantize_weight, (w1, w2, w1.mT, w2.mT)))


def _locate(parameters: Parameters, ready: Weight | None) -> mlp.Linear:
    weight = scattered(parameters.weights)
    return mlp.Linear(family_for(weight.device), weight, parameters.stacked_biases(), ready)


def _trains(parameters: list[Tensor]) -> bool:
    return any(each.requires_grad for each in parameters)


class Experts(Function):
    @staticmethod
    def forward(ctx: Any, call: Call, keep: bool, x: Tensor, probs: Tensor, *_: Tensor) -> Tensor:
        ready = call.quantized or (None,) * 4
        fc1, fc2 = _locate(call.fc1, ready[0]), _locate(call.fc2, ready[1])
        y, preact = mlp.forward(x, probs, fc1, fc2, call.rows, call.activation, keep)
        # Saved, since autograd lets go of these after the backward pass, but not of attributes.
        transposes = [tensor for weight in ready[2:] for tensor in weight or ()]
        ctx.call = call._replace(quantized=None)
        ctx.save_for_backward(x, probs, preact, *transposes)
        return cleared(y, call.rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (x, probs, preact, *ready), (fc1, fc2, rows, activation, _) = ctx.saved_tensors, ctx.call
        ctx.maybe_clear_saved_tensors()
        first = _locate(fc1, Weight(*ready[:2]) if ready else None)
        second = _locate(fc2, Weight(*ready[2:]) if ready else None)
        of_parameters = map(_trains, (fc1.weights, fc1.biases, fc2.weights, fc2.biases))
        wanted = mlp.Wanted._make([ctx.needs_input_grad[2], *of_parameters, True])

        grad_preact, shares, wgrad = mlp.fc2_backward(
            grad_y, preact, probs, second, rows, activation, wanted
        )
        of_fc2 = fc2.owner.gradients(fc2, wgrad)
        del preact, wgrad  # before the rows' gradient is allocated
        grad_x = grad_preact.for_x and cleared(first.dgrad(grad_preact.for_x, rows), rows)
        of_fc1 = fc1.owner.gradients(fc1, mlp.fc1_wgrad(grad_preact, x, first, rows))
        return None, None, grad_x, cleared(shares, rows).sum(1).to(probs.dtype), *of_fc1, *of_fc2
