"""Change how some of the tensors that autograd saves are kept, and leave the rest alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from moeconf_kernels.reference import reference_experts

Restore = Callable[[], Tensor]


def keeper() -> Callable[[Tensor], Restore]:
    """How autograd would keep a tensor now: through the innermost hooks, or as it is."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return lambda tensor: tensor.detach().detach
    pack, unpack = hooks
    return lambda tensor: functools.partial(unpack, pack(tensor))


def intercepting(substitute: Callable[[Tensor], Restore | None]) -> saved_tensors_hooks:
    """torch runs only the innermost hooks. These pass on what `substitute` does not take, so that
    a checkpoint around them still works."""
    keep = keeper()
    return saved_tensors_hooks(lambda saved: substitute(saved) or keep(saved), lambda get: get())


def same_view(saved: Tensor, storage: Restore) -> Restore:
    """Restore `saved` from a tensor whose storage will hold the same values as its own."""
    layout = saved.shape, saved.stride(), saved.storage_offset()
    return lambda: storage().as_strided(*layout)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor | None, random: bool) -> Tensor:
    """Keep only the inputs, and call `function` again in the backward pass."""
    # Saving the generator's state costs time, and cannot be captured in a CUDA graph.
    y: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=random)
    return y


def experts_without_activation(
    *operands: Tensor, activation: Callable[[Tensor], Tensor], **biases: Any
) -> Tensor:
    """`reference_experts`, keeping only the input of the activation.

    A checkpoint drops what the activation saves, but not its output, which the next product saves.
    """
    outputs: list[tuple[Tensor, Restore]] = []

    def activate(hidden: Tensor) -> Tensor:
        output, get_hidden = recomputed(activation, hidden, random=False), keeper()(hidden)
        outputs.append((output, functools.cache(lambda: activation(get_hidden().detach()))))
        return output

    def substitute(saved: Tensor) -> Restore | None:
        return next((same_view(saved, get) for made, get in outputs if saved._base is made), None)

    try:
        with intercepting(substitute):
            return reference_experts(*operands, **biases, activation=activate)
    finally:
        outputs.clear()  # autograd keeps the hooks alive, and this list with them
