"""The `torch.library` operators of the FP8 experts, for compilers and dispatch modes.

One operator is a whole pass, since the quantized tensors within it are no gradients that autograd
could carry. The kernels are imported on first use, so that this module loads without Triton.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.fp8.operands import empty_weight
from moeconf_kernels.fused.layout import Operands, empty_like_weight
from moeconf_kernels.fused.ops import Gradients, spread
from moeconf_kernels.fused.routing import Routing, empty_routing


@torch.library.custom_op("moeconf::quantize_fp8", mutates_args=())
def quantize_fp8(weight: Tensor) -> list[Tensor]:
    """The values and scales of a `Weight`."""
    from moeconf_kernels.fused.fp8 import families, quantize

    with torch.cuda.device_of(weight):
        families.require_hopper(weight.device)
        return list(quantize.quantize_weight(weight))


@quantize_fp8.register_fake
def _(weight: Tensor) -> list[Tensor]:
    return list(empty_weight(weight, *weight.shape))


@torch.library.custom_op("moeconf::experts_fp8", mutates_args=())
def experts_fp8(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    weights: Tensor,
    expert_ids: Tensor,
    ready: Sequence[Tensor],
    activation: str,
    keep: bool,
) -> list[Tensor]:
    """The output, the pre-activation (empty unless `keep`), and the tables of a `Routing`.

    `ready` is empty, or holds the tensors of a `QuantizedExperts`.
    """
    from moeconf_kernels.fused import rowwise
    from moeconf_kernels.fused.fp8 import routed

    operands = Operands(x, w1, b1, w2, b2, weights, expert_ids)
    y, preact, routing = routed.forward(operands, ready[:4], Activation.from_key(activation), keep)
    if preact is None:
        return [y, x.new_empty(routing.rows, 0), *routing]
    with torch.cuda.device_of(x):
        rowwise.clear_unrouted(preact, routing)
    return [y, preact, *routing]


@experts_fp8.register_fake
def _(x: Tensor, w1: Tensor, *rest: Any) -> list[Tensor]:
    *_, expert_ids, _, _, keep = rest
    preact = x.new_empty(expert_ids.numel(), w1.shape[1] if keep else 0)
    return [x.new_empty(x.shape), preact, *empty_routing(expert_ids, w1.shape[0])]


@torch.library.custom_op("moeconf::experts_fp8_backward", mutates_args=())
def experts_fp8_backward(
    grad_y: Tensor,
    x: Tensor | None,
    w1: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    weights: Tensor,
    preact: Tensor,
    tables: Sequence[Tensor],
    ready: Sequence[Tensor],
    activation: str,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The `wanted` ones among the gradients of x, w1, b1, w2, b2 and weights."""
    from moeconf_kernels.fused.fp8 import routed

    kept, parsed = [x, w1, w2, b2, weights, preact], Activation.from_key(activation)
    return routed.backward(grad_y, kept, ready, Routing(*tables), parsed, wanted)


@experts_fp8_backward.register_fake
def _(
    grad_y: Tensor, x: Any, w1: Tensor, w2: Tensor, b2: Any, weights: Tensor, *rest: Any
) -> list[Tensor]:
    gradients = (
        grad_y.new_empty(grad_y.shape),
        empty_like_weight(w1),
        w1.new_empty(w1.shape[:2]),
        empty_like_weight(w2),
        w2.new_empty(w2.shape[:2]),
        weights.new_empty(weights.shape),
    )
    return [gradient for gradient, asked in zip(gradients, rest[-1], strict=True) if asked]


def wanted_of(operands: Operands) -> list[bool]:
    return [each is not None and each.requires_grad for each in operands[:6]]


def save(
    ctx: Any,
    operands: Operands,
    preact: Tensor | None,
    tables: Sequence[Tensor],
    ready: Sequence[Tensor],
) -> None:
    x, w1, _, w2, b2, weights, _ = operands
    ctx.wanted = wanted_of(operands)
    x_if_needed = x if w1.requires_grad else None
    ctx.save_for_backward(x_if_needed, w1, w2, b2, weights, preact, *tables, *ready[4:])


def saved(ctx: Any) -> tuple[list[Any], list[Tensor], list[Tensor]]:
    """The operands with the pre-activation, the tables, and the quantized transposes."""
    tensors = list(ctx.saved_tensors)
    return tensors[:6], tensors[6:10], tensors[10:]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    (*operands, ready, ctx.activation, _), (_, preact, *tables) = inputs, output
    ctx.mark_non_differentiable(preact)
    ctx.set_materialize_grads(False)
    save(ctx, Operands(*operands), preact, tables, ready)


def _gradients(ctx: Any, grads: list[Tensor]) -> Gradients:
    kept, tables, ready = saved(ctx)
    found = experts_fp8_backward(grads[0], *kept, tables, ready, ctx.activation, ctx.wanted)
    return *spread(found, ctx.wanted), None, [None] * (2 * len(ready)), None, None


experts_fp8.register_autograd(_gradients, setup_context=_keep)
