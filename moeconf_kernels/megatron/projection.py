"""fc1 or fc2 of all local experts, and the ways by which its gradients reach the parameters."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeconf_kernels.fused.passes import Wgrad
from moeconf_kernels.fused.scattered import Matrices, Scattered, scattered

Gradients = list[Tensor | None]
"""What autograd gets for each of `Projection.for_autograd`."""

_requires_grad = attrgetter("requires_grad")
_main_grad = attrgetter("main_grad")
_version = attrgetter("_version")


class Projection(NamedTuple):
    """The parameters as one forward pass found them, one for each expert."""

    weights: list[Any]
    biases: list[Any]
    located: Scattered
    """Where the weights lay then. FSDP may move them before the backward pass."""
    into_main_grad: bool
    """Megatron's `gradient_accumulation_fusion`."""
    deliver: Callable[["Projection", Wgrad], Gradients]
    """It computes the gradients, or leaves that to `backward_dw`."""
    is_tracked: bool = True
    """Whether autograd visits every weight. If not, one of them keeps the layer in the graph."""

    def for_autograd(self) -> list[Tensor]:
        return (self.weights if self.is_tracked else self.weights[:1]) + self.biases

    def stacked_biases(self) -> Tensor | None:
        return torch.stack(self.biases) if self.biases else None

    def versions(self) -> list[int]:
        """Autograd's counts of the changes in place."""
        return list(map(_version, self.weights))


def any_trains(parameters: Sequence[Tensor]) -> bool:
    return any(map(_requires_grad, parameters))


def all_train(parameters: Sequence[Tensor]) -> bool:
    return all(map(_requires_grad, parameters))


def at_once(projection: Projection, wgrad: Wgrad) -> Gradients:
    if not projection.is_tracked:
        main_grads = list(map(_main_grad, projection.weights))
        wgrad.of_weight(_locate_like(projection.weights[0], main_grads), True)
        return [None, *bias_gradients(projection, wgrad)]
    destination = WeightGradients(projection)
    destination.write(wgrad)
    return destination.for_autograd + bias_gradients(projection, wgrad)


def bias_gradients(projection: Projection, wgrad: Wgrad) -> Gradients:
    """As in Megatron, they never go straight to `main_grad`."""
    biases = projection.biases
    if not any_trains(biases):
        return [None] * len(biases)
    stacked = biases[0].new_empty(len(biases), *biases[0].shape)
    wgrad.of_bias(stacked[:, :, None], False)
    return _for_the_trained(biases, stacked)


class WeightGradients:
    """Where the weights' gradients go: into `main_grad`, or into new tensors for autograd."""

    def __init__(self, projection: Projection) -> None:
        weights = projection.weights
        self.out: Matrices | None = None
        self.for_autograd: Gradients = [None] * len(weights)
        self.main_grads = main_grads_of(weights) if projection.into_main_grad else None
        if self.main_grads:
            self.out = _locate_like(weights[0], self.main_grads)
            self.for_autograd = placeholders(weights)
        elif any_trains(weights):
            self.out = weights[0].new_empty(len(weights), *weights[0].shape)
            self.for_autograd = _for_the_trained(weights, self.out)

    def write(self, wgrad: Wgrad) -> None:
        if self.out is not None:
            wgrad.of_weight(self.out, bool(self.main_grads))


def _for_the_trained(parameters: list[Tensor], stacked: Tensor) -> Gradients:
    pairs = zip(parameters, stacked.unbind(), strict=True)
    return [gradient if each.requires_grad else None for each, gradient in pairs]


def main_grads_of(weights: list[Any]) -> list[Tensor] | None:
    """None unless all weights train and have one."""
    if not all_train(weights):
        return None
    if hasattr(weights[0], "__fsdp_param__"):
        return _lent_by_fsdp(weights)
    buffers: list[Any] = [getattr(weight, "main_grad", None) for weight in weights]
    return None if type(None) in map(type, buffers) else buffers


def _locate_like(weight: Tensor, main_grads: list[Tensor]) -> Scattered:
    first = main_grads[0]
    if (first.shape, first.device) != (weight.shape, weight.device):
        raise ValueError(
            f"main_grad is {tuple(first.shape)} on {first.device}, but its parameter is "
            f"{tuple(weight.shape)} on {weight.device}"
        )
    return scattered(main_grads)


def _lent_by_fsdp(weights: list[Any]) -> list[Tensor]:
    """Megatron-FSDP allocates them on demand, and says whether they hold a sum so far."""
    for weight in weights:
        weight.main_grad = weight.get_main_grad()
    buffers = [weight.main_grad for weight in weights]
    if getattr(weights[0], "overwrite_main_grad", False):
        torch._foreach_zero_(buffers)
    return buffers


def placeholders(weights: list[Any]) -> Gradients:
    """With `overlap_grad_reduce`, DDP insists on a `.grad`, which it then throws away."""
    first = weights[0]
    if not hasattr(first, "grad_added_to_main_grad"):
        return [None] * len(weights)
    for weight in weights:
        weight.grad_added_to_main_grad = True
    zeros = _zeros(first.shape, first.dtype, first.device)
    return [zeros.data for _ in weights]  # cheaper than `detach()`


@functools.cache
def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Shared by all experts of all layers. Autograd takes over an alias of it without a copy."""
    return torch.zeros(shape, dtype=dtype, device=device)


def require_unchanged(projection: Projection, versions: list[int]) -> None:
    """Autograd's check of saved tensors, at a tenth of what saving each weight costs the host."""
    if projection.versions() != versions:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            "operation: an expert's weight changed between the forward and the backward pass"
        )
