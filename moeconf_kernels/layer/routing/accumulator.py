"""Running sums over the micro-batches of a step."""

import sys
import traceback
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from moeconf_kernels.layer.routing.custom_ops import custom_op_when_compiled


class FixedDtypeModule(nn.Module):
    """A module whose buffers and tensor attributes follow it to a device, but never to a dtype.

    What differs from rank to rank is an attribute, not a buffer: DDP overwrites buffers with
    rank 0's. Attributes are in no checkpoint, so they never go to the meta device.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, before in buffers.items():
            if (after := self.get_buffer(name)).dtype != before.dtype:
                setattr(self, name, before.to(after.device))
        for name, value in list(vars(self).items()):
            if isinstance(value, Tensor) and not (moved := fn(value)).is_meta:
                setattr(self, name, value.to(moved.device))
        return self


class Accumulator(FixedDtypeModule):
    """A sum that counts each training micro-batch once, however often it is recomputed."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.total = torch.zeros(size, dtype=dtype, device=device)
        self.count = torch.zeros((), dtype=torch.int64, device=device)

    def add(self, value: Tensor) -> None:
        _add(self.total, self.count, value.detach(), torch.is_grad_enabled())

    def mean(self) -> Tensor:
        return self.total.float() / self.count.clamp(min=1)

    def clear(self) -> None:
        self.total.zero_()
        self.count.zero_()


def backward_may_follow() -> bool:
    """False under plain `no_grad`. Compiled code cannot tell, and leaves it to `Accumulator`."""
    return torch.is_grad_enabled() or torch.compiler.is_compiling() or _in_autograd_function()


def _in_autograd_function() -> bool:
    """Whether this is the forward pass of a function whose backward pass may run, as the first
    pass of reentrant checkpointing is. Unlike `no_grad`, one turns forward-mode gradients off."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    # Only the function's context tells whether it was itself called under `no_grad`.
    firsts = (
        frame.f_locals.get(frame.f_code.co_varnames[0])
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount
    )
    contexts = [first for first in firsts if isinstance(first, BackwardCFunction)]
    return not contexts or any(context.next_functions for context in contexts)


def _add_once(total: Tensor, count: Tensor, value: Tensor, with_grad: bool) -> None:
    recomputing = torch._C._current_graph_task_id() != -1
    if not recomputing and (with_grad or _in_autograd_function()):
        total.add_(value)
        count.add_(1)


# Compiled code must ask those questions on each call.
_add = custom_op_when_compiled(_add_once, lambda *_: None, mutates=("total", "count"))
