"""Drop activations in the forward pass, and compute them again in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moeconf_kernels.layer.memory.saved_tensors import (
    Restore,
    current_packer,
    intercepting,
    same_view,
)
from moeconf_kernels.reference import reference_experts


def recomputed(function: Callable[..., Tensor], *inputs: Tensor | None, random: bool) -> Tensor:
    """Keep only the inputs, and call `function` again in the backward pass."""
    # Saving the generator's state costs time, and cannot be captured in a CUDA graph.
    y: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=random)
    return y


def experts_without_activation(
    *operands: Tensor, activation: Callable[[Tensor], Tensor], **options: Any
) -> Tensor:
    """`reference_experts`, keeping only the input of the activation.

    A checkpoint drops what the activation saves, but not its output, which the second GEMM saves.
    """
    outputs: list[tuple[Tensor, Restore]] = []

    def activate(hidden: Tensor) -> Tensor:
        output, get_hidden = recomputed(activation, hidden, random=False), current_packer()(hidden)
        outputs.append((output, functools.cache(lambda: activation(get_hidden().detach()))))
        return output

    def substitute(saved: Tensor) -> Restore | None:
        return next((same_view(saved, get) for made, get in outputs if saved._base is made), None)

    try:
        with intercepting(substitute):
            return reference_experts(*operands, **options, activation=activate)
    finally:
        outputs.clear()  # autograd keeps the hooks alive, and this list with them
