"""Change how some of the tensors that autograd saves are kept, and leave the rest alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

Restore = Callable[[], Tensor]


def current_packer() -> Callable[[Tensor], Restore]:
    """How autograd would keep a tensor now: through the innermost hooks, or as it is."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return lambda tensor: tensor.detach().detach
    pack, unpack = hooks
    return lambda tensor: functools.partial(unpack, pack(tensor))


def intercepting(substitute: Callable[[Tensor], Restore | None]) -> saved_tensors_hooks:
    """torch runs only the innermost hooks. These pass on what `substitute` does not take, so that
    a checkpoint around them still works."""
    keep = current_packer()
    return saved_tensors_hooks(lambda saved: substitute(saved) or keep(saved), lambda get: get())


def same_view(saved: Tensor, storage: Restore) -> Restore:
    """Restore `saved` from a tensor whose storage will hold the same values as its own."""
    layout = saved.shape, saved.stride(), saved.storage_offset()
    return lambda: storage().as_strided(*layout)
