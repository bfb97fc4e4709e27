"""The experts as one autograd function, for plain eager calls.

It runs what the operators of `ops` run. Going through the dispatcher five times a step adds to the
host's time, which can leave a fast GPU waiting.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.layout import empty_first_product
from moeconf_kernels.fused.ops import Gradients, spread
from moeconf_kernels.fused.routing import Routing

_PLAIN = (Tensor, torch.nn.Parameter)
_compiled_for: set[tuple[object, ...]] = set()


class Operands(NamedTuple):
    x: Tensor
    w1: Tensor
    b1: Tensor | None
    w2: Tensor
    b2: Tensor | None
    weights: Tensor
    expert_ids: Tensor


def is_watched(operands: Operands) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass needs to see the operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or any(tensor is not None and type(tensor) not in _PLAIN for tensor in operands)
    )


def direct_experts(operands: Operands, activation: Activation, keep: bool) -> Tensor:
    w1, w2, top_k = operands.w1, operands.w2, operands.expert_ids.shape[1]
    kind = w1.device, w1.dtype, w1.shape, w1.stride(), w2.stride(), top_k, activation.key, keep
    if w1.is_cuda and kind not in _compiled_for:
        _compiled_for.add(kind)
        with torch.cuda.device_of(w1):
            compile_ahead(operands, activation, keep)
    return _Experts.apply(activation, keep, *operands)


def compile_ahead(operands: Operands, activation: Activation, keep: bool) -> None:
    """One after the other, as each is first launched, the kernels take twice as long to compile."""
    from moeconf_kernels.fused.launching import rehearse

    def twin(tensor: Any) -> Any:
        if tensor is None:
            return None
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def step() -> None:
        y, kept = _forward(Operands(*map(twin, operands)), activation, keep, wanted)
        if keep:
            _backward(y, kept, activation, wanted)

    wanted = [tensor is not None and tensor.requires_grad for tensor in operands]
    rehearse(step)


def _forward(
    operands: Operands, activation: Activation, keep: bool, wanted: Sequence[bool]
) -> tuple[Tensor, list[Any]]:
    """The output, and what `_backward` needs."""
    from moeconf_kernels.fused import passes, sort

    x, w1, b1, w2, b2, weights, expert_ids = operands
    routing = sort.sort_slots(expert_ids, w1.shape[0])
    hidden, activated = empty_first_product(w1, routing.rows, activation, keep)
    passes.expand(x, w1, b1, routing, activation, hidden, activated)
    y = passes.contract(activated, w2, b2, weights, routing)
    return y, [x if wanted[1] else None, w1, hidden, w2, b2, weights, *routing]


def _backward(
    grad_y: Tensor, kept: list[Any], activation: Activation, wanted: Sequence[bool]
) -> Gradients:
    """It empties `kept`, so that the first product's memory can serve the second half."""
    from moeconf_kernels.fused import passes

    x, w1, hidden, w2, b2, weights, *tables = kept
    kept.clear()
    routing, first, second = Routing(*tables), wanted[:3], wanted[3:6]
    grad_hidden, *of_second = passes.contract_backward(
        grad_y, hidden, w2, b2, weights, routing, activation, (True, *second)
    )
    del hidden
    of_first = passes.expand_backward(grad_hidden, x, w1, routing, first)
    return *spread(of_first, first), *spread(of_second, second), None


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, keep: bool, *tensors: Any) -> Tensor:
        ctx.activation = activation
        with torch.cuda.device_of(tensors[0]):
            y, kept = _forward(Operands(*tensors), activation, keep, ctx.needs_input_grad[2:])
        ctx.save_for_backward(*kept)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        kept = list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()
        with torch.cuda.device_of(grad_y):
            return None, None, *_backward(grad_y, kept, ctx.activation, ctx.needs_input_grad[2:])
