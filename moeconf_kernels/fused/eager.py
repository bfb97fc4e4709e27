"""The experts as one autograd function, for plain eager calls.

It runs what the operators of `ops` run. Going through the dispatcher five times a step adds to the
host's time, which can leave a fast GPU waiting.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import mlp, sort
from moeconf_kernels.fused.families import family_for
from moeconf_kernels.fused.interface import Family
from moeconf_kernels.fused.launching import rehearse
from moeconf_kernels.fused.layout import Operands
from moeconf_kernels.fused.ops import Gradients, spread
from moeconf_kernels.fused.routing import Routing

Families = tuple[Family, Family]
"""Those of fc1 and fc2."""
_compiled_for: set[tuple[object, ...]] = set()


def eager_experts(operands: Operands, activation: Activation, keep: bool) -> Tensor:
    w1, w2, top_k = operands.w1, operands.w2, operands.expert_ids.shape[1]
    kind = w1.device, w1.dtype, w1.shape, w1.stride(), w2.stride(), top_k, activation.key, keep
    with torch.cuda.device_of(w1):
        families = family_for(w1, activation), family_for(w2)
        if w1.is_cuda and (kind, families) not in _compiled_for:
            _compiled_for.add((kind, families))
            compile_ahead(families, operands, activation, keep)
        return _Experts.apply((families, activation, keep), *operands)


def compile_ahead(
    families: Families, operands: Operands, activation: Activation, keep: bool
) -> None:
    """One after the other, as each is first launched, the kernels take twice as long to compile."""

    def step() -> None:
        y, kept = _forward(families, Operands(*map(twin, operands)), activation, keep, wanted)
        if keep:
            _backward(families, y, kept, activation, wanted)

    wanted = [tensor is not None and tensor.requires_grad for tensor in operands]
    rehearse(step)


def twin(tensor: Any) -> Any:
    if tensor is None:
        return None
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _forward(
    families: Families,
    operands: Operands,
    activation: Activation,
    keep: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor, list[Any]]:
    """The output, and what `_backward` needs."""
    x, w1, b1, w2, b2, weights, expert_ids = operands
    routing = sort.sort_slots(expert_ids, w1.shape[0])
    preact, activated = mlp.fc1(families[0], x, w1, b1, routing, activation, keep)
    assert activated is not None
    y = mlp.fc2(families[1], activated, w2, b2, weights, routing)
    return y, [x if wanted[1] else None, w1, preact, w2, b2, weights, *routing]


def _backward(
    families: Families,
    grad_y: Tensor,
    kept: list[Any],
    activation: Activation,
    wanted: Sequence[bool],
) -> Gradients:
    """It empties `kept`, so that the pre-activation's memory can serve fc1's gradients."""
    x, w1, preact, w2, b2, weights, *tables = kept
    kept.clear()
    routing, first, second = Routing(*tables), wanted[:3], wanted[3:6]
    grad_preact, *of_second = mlp.fc2_backward(
        families[1], grad_y, preact, w2, b2, weights, routing, activation, (True, *second)
    )
    del preact
    of_first = mlp.fc1_backward(families[0], grad_preact, x, w1, routing, first)
    return *spread(of_first, first), *spread(of_second, second), None


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Families, Activation, bool], *tensors: Any) -> Tensor:
        ctx.families, ctx.activation, keep = settings
        wanted = ctx.needs_input_grad[1:]
        y, kept = _forward(ctx.families, Operands(*tensors), ctx.activation, keep, wanted)
        ctx.save_for_backward(*kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        """Only under `create_graph` is there a second derivative to refuse."""
        return (_guarded_gradients if torch.is_grad_enabled() else _gradients)(ctx, grad_y)


def _gradients(ctx: Any, grad_y: Tensor) -> Gradients:
    """Autograd has made the forward pass's device and stream current."""
    kept = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return None, *_backward(ctx.families, grad_y, kept, ctx.activation, ctx.needs_input_grad[1:])


_guarded_gradients = once_differentiable(_gradients)
