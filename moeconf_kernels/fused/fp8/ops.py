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
from moeconf_kernels.fused.ops import Gradients, empty_gradients, for_watchers, only, spread
from moeconf_kernels.fused.passes import Operands, Wanted, trained
from moeconf_kernels.fused.routing import Routing, empty_routing


@torch.library.custom_op("moeconf::quantize_fp8", mutates_args=())
def quantize_fp8(weight: Tensor) -> list[Tensor]:
    """The values and scales of a `Weight`."""
    from moeconf_kernels.fused.fp8 import families, quantize

    with torch.cuda.device_of(weight):
        families.require_support(weight.device)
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
    from moeconf_kernels.fused import precisions, routed

    operands = Operands(x, w1, b1, w2, b2, weights)
    wanted = Wanted(x=keep)  # any wanted gradient keeps the pre-activation
    with torch.cuda.device_of(x):
        call = routed.call_for(precisions.FP8, w1, w2, Activation.from_key(activation), wanted)
        y, routing, kept = routed.forward(call, operands, expert_ids, ready[:4])
        return [y, for_watchers(kept[2] if kept else None, w1, routing), *routing]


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
    asked: Sequence[bool],
) -> list[Tensor]:
    """The `asked` ones among the gradients of x, w1, b1, w2, b2 and weights."""
    from moeconf_kernels.fused import precisions, routed

    operands = Operands(x, w1, None, w2, b2, weights)  # type: ignore[arg-type]
    kept, parsed = [x, weights, preact, None, None], Activation.from_key(activation)
    with torch.cuda.device_of(grad_y):
        call = routed.call_for(precisions.FP8, w1, w2, parsed, Wanted(*asked))
        found = routed.backward(call, grad_y, operands, Routing(*tables), kept, ready)
    return only(found[: len(asked)], asked)


@experts_fp8_backward.register_fake
def _(
    grad_y: Tensor, x: Any, w1: Tensor, w2: Tensor, b2: Any, weights: Tensor, *rest: Any
) -> list[Tensor]:
    grad_x, grad_weights = grad_y.new_empty(grad_y.shape), weights.new_empty(weights.shape)
    return only([grad_x, *empty_gradients(w1), *empty_gradients(w2), grad_weights], rest[-1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, w1, b1, w2, b2, weights, _, ready, ctx.activation, _ = inputs
    _, preact, *tables = output
    ctx.asked = trained([x, w1, b1, w2, b2, weights])
    ctx.mark_non_differentiable(preact)
    ctx.set_materialize_grads(False)
    x_if_needed = x if w1.requires_grad else None
    ctx.save_for_backward(x_if_needed, w1, w2, b2, weights, preact, *tables, *ready[4:])


def _gradients(ctx: Any, grads: list[Tensor]) -> Gradients:
    saved = list(ctx.saved_tensors)
    operands, tables, ready = saved[:6], saved[6:10], saved[10:]
    found = experts_fp8_backward(grads[0], *operands, tables, ready, ctx.activation, ctx.asked)
    return *spread(found, ctx.asked), None, [None] * (2 * len(ready)), None, None


experts_fp8.register_autograd(_gradients, setup_context=_keep)
