"""An adapter's parameters as a `LoRA`, whose gradients go where its own layers would put them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moeconf_kernels.lora import LoRA, check_lora
from moeconf_kernels.megatron.notices import CannotFuse
from moeconf_kernels.megatron.parameters import accumulates_in_main_grad, parameters_of
from moeconf_kernels.megatron.projection import main_grads_of, placeholders
from moeconf_kernels.megatron.stock import Adapter


def lora_of(adapter: Adapter | None, shape: Sequence[int], device: torch.device) -> LoRA | None:
    """For weights of `shape`, which is [experts, out, in]."""
    if adapter is None:
        return None
    lora = LoRA(_factor(adapter.a), _factor(adapter.b), adapter.scale)
    try:
        check_lora("the experts' adapter", lora, shape, device)
    except (TypeError, ValueError) as error:
        raise CannotFuse(str(error)) from None
    return lora


def _factor(linear: Any) -> Tensor:
    """[experts or 1, out, in], from a matrix for each expert, one for all, or a stack."""
    weights: list[Tensor] = parameters_of([linear], hasattr(linear, "num_gemms"), "weight")
    if not weights:
        raise CannotFuse("the adapters' weights are not parameters of their linear layers")
    if hasattr(weights[0], "__fsdp_param__"):
        raise CannotFuse("the experts have adapters under Megatron-FSDP")
    if weights[0].dim() == 3:
        return weights[0]
    if accumulates_in_main_grad(linear):
        stacked: Tensor = _StackedForMainGrad.apply(*weights)
        return stacked
    return weights[0][None] if len(weights) == 1 else torch.stack(weights)


class _StackedForMainGrad(torch.autograd.Function):
    """Through `.grad`, DDP's hook would launch a kernel for each expert. It would also drop the
    gradient, had the adapter's own forward pass run earlier in the step."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.weights = list(weights)
        return torch.stack(weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        main_grads = main_grads_of(ctx.weights)
        if main_grads is None:
            return gradient.unbind()
        # Only tensors of one dtype and layout are added in a single launch.
        torch._foreach_add_(main_grads, gradient.to(main_grads[0].dtype).contiguous().unbind())
        return tuple(placeholders(ctx.weights))
