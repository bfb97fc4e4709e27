"""The experts as one autograd function, for plain eager calls.

It runs what the operators of `ops` run. Going through the dispatcher five times a step would take
the host about as long again, and leave a fast GPU waiting.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.layout import empty_first_product
from moeconf_kernels.fused.ops import Gradients, spread
from moeconf_kernels.fused.routing import Routing

_PLAIN = (Tensor, torch.nn.Parameter)


def is_watched(*tensors: Tensor) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass needs to see the operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or any(type(tensor) not in _PLAIN for tensor in tensors)
    )


class DirectExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w1: Tensor,
        b1: Tensor | None,
        w2: Tensor,
        b2: Tensor | None,
        weights: Tensor,
        expert_ids: Tensor,
        activation: Activation,
        keep: bool,
    ) -> Tensor:
        from moeconf_kernels.fused import passes, sort

        with torch.cuda.device_of(x):
            routing = sort.sort_slots(expert_ids, w1.shape[0])
            hidden, activated = empty_first_product(w1, routing.rows, activation, keep)
            passes.expand(x, w1, b1, routing, activation, hidden, activated)
            y = passes.contract(activated, w2, b2, weights, routing)
        ctx.activation = activation
        kept_x = x if w1.requires_grad else None
        ctx.save_for_backward(kept_x, w1, hidden, w2, b2, weights, *routing)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        from moeconf_kernels.fused import passes

        x, w1, hidden, w2, b2, weights, *tables = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        routing = Routing(*tables)
        first, second = ctx.needs_input_grad[:3], ctx.needs_input_grad[3:6]
        with torch.cuda.device_of(w1):
            grad_hidden, *of_second = passes.contract_backward(
                grad_y, hidden, w2, b2, weights, routing, ctx.activation, (True, *second)
            )
            del hidden  # its memory serves the other half of the pass
            of_first = passes.expand_backward(grad_hidden, x, w1, routing, first)
        return *spread(of_first, first), *spread(of_second, second), None, None, None
