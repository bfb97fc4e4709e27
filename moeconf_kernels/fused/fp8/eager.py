"""The FP8 experts as one autograd function, which spares plain eager calls the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.eager import twin
from moeconf_kernels.fused.fp8 import ops, routed
from moeconf_kernels.fused.fp8.families import family_for
from moeconf_kernels.fused.launching import rehearse
from moeconf_kernels.fused.layout import Operands
from moeconf_kernels.fused.ops import Gradients, spread
from moeconf_kernels.fused.routing import Routing

_compiled_for: set[tuple[object, ...]] = set()


def eager_experts(
    operands: Operands, ready: Sequence[Tensor], activation: Activation, keep: bool
) -> Tensor:
    w1, top_k = operands.w1, operands.expert_ids.shape[1]
    kind = w1.device, w1.dtype, w1.shape, top_k, activation.key, keep, len(ready)
    if w1.is_cuda and kind not in _compiled_for:
        with torch.cuda.device_of(w1):
            family_for(w1.device)  # any check of the kernels has to run for real
            _compiled_for.add(kind)
            compile_ahead(operands, ready, activation, keep)
    y: Tensor = _Experts.apply((ready, activation, keep), *operands)
    return y


def compile_ahead(
    operands: Operands, ready: Sequence[Tensor], activation: Activation, keep: bool
) -> None:
    """Side by side, and not one after the other as each kernel is first launched."""

    def step() -> None:
        twins, copies = Operands(*map(twin, operands)), [*map(twin, ready)]
        y, preact, routing = routed.forward(twins, copies[:4], activation, keep)
        if keep:
            kept = [twins.x, twins.w1, twins.w2, twins.b2, twins.weights, preact]
            routed.backward(y, kept, copies[4:], routing, activation, ops.wanted_of(operands))

    rehearse(step)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[list[Tensor], Activation, bool], *tensors: Any) -> Tensor:
        (ready, ctx.activation, keep), operands = settings, Operands(*tensors)
        y, preact, routing = routed.forward(operands, ready[:4], ctx.activation, keep)
        ops.save(ctx, operands, preact, routing, ready)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        kept, tables, ready = ops.saved(ctx)
        ctx.maybe_clear_saved_tensors()
        found = routed.backward(grad_y, kept, ready, Routing(*tables), ctx.activation, ctx.wanted)
        return None, *spread(found, ctx.wanted), None
