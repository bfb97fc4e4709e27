"""Routed experts in plain torch: the `torch` backend, and what the kernels are tested against."""

from typing import Any

import torch
from torch.nn import functional as F

from moeconf_kernels import blockwise
from moeconf_kernels.activation import Activation, ActivationLike
from moeconf_kernels.lora import FlatLoRA, LoRA, as_stacked, check_lora, refuse_in_fp8
from moeconf_kernels.packed.matrices import PackedMatrices
from moeconf_kernels.packed.weight import PackedExperts, matrices_of, refuse_packed_in_fp8


def reference_experts(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    expert_ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    b1: torch.Tensor | None = None,
    b2: torch.Tensor | None = None,
    activation: ActivationLike = "silu",
    lora1: LoRA | FlatLoRA | None = None,
    lora2: LoRA | FlatLoRA | None = None,
    fp8: blockwise.Recipe | None = None,
) -> torch.Tensor:
    """Compute what `fused_experts` does, one expert at a time, on any device."""
    if isinstance(activation, str):
        activation = Activation(activation)
    for name, lora, weight in ("lora1", lora1, w1), ("lora2", lora2, w2):
        if lora is not None:
            check_lora(name, lora, weight.shape, x.device)
    num_experts, (tokens, top_k) = w1.shape[0], expert_ids.shape
    ids = expert_ids.flatten().long()
    ids = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts)
    counts = torch.bincount(ids, minlength=num_experts + 1).tolist()[:num_experts]
    slots = ids.argsort(stable=True)[: sum(counts)]

    # Unlike plain indexing, an embedding sums its gradient in a fixed order on every device.
    rows = F.embedding(slots // max(top_k, 1), x if fp8 is None else _as_autocast(x).float())
    factors = weights.flatten()[slots, None]
    if fp8 is None:
        hidden = _adapted(rows, w1, b1, as_stacked(lora1), counts)
        rows = _adapted(activation(hidden), w2, b2, as_stacked(lora2), counts)
        wide = torch.promote_types(rows.dtype, torch.float32)
        weighted = rows.to(wide) * factors.to(wide)
    else:
        refuse_in_fp8(lora1, lora2)
        refuse_packed_in_fp8(w1, w2)
        blockwise.check_recipe(fp8, w1, w2)
        hidden = _per_expert_in_fp8(rows, w1, b1, counts, torch.ones_like(factors))
        # As in Megatron, the routing weight comes before fc2, and so before its quantization.
        weighted = _per_expert_in_fp8(activation(hidden) * factors.float(), w2, b2, counts, factors)
        rows = weighted.to(_as_autocast(w2).dtype)

    # One row for each slot, then a sum: unlike index_add, this has a fixed order on a GPU.
    by_slot = weighted.new_zeros(tokens * top_k, w2.shape[1]).index_put((slots,), weighted)
    return by_slot.view(tokens, top_k, w2.shape[1]).sum(dim=1).to(rows.dtype)


def _adapted(
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    lora: LoRA | None,
    counts: list[int],
) -> torch.Tensor:
    if isinstance(weight, PackedExperts):
        rows, bias = _as_autocast(rows), None if bias is None else _as_autocast(bias)
        out: torch.Tensor = _PackedLinear.apply(rows, bias, matrices_of(weight, rows.dtype), counts)
    else:
        out = _per_expert(rows, weight, bias, counts)
    if lora is None:
        return out
    a, b = (factor.expand(len(counts), -1, -1).to(out.dtype) for factor in (lora.a, lora.b))
    return out + _per_expert(lora.scale * _per_expert(rows, a, None, counts), b, None, counts)


def _per_expert(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, counts: list[int]
) -> torch.Tensor:
    # Empty experts take part too, so that every rank has a gradient for every parameter.
    biases = [None] * len(counts) if bias is None else bias.unbind()
    parts = zip(rows.split(counts), weight.unbind(), biases, strict=True)
    return torch.cat([F.linear(*part) for part in parts])


class _PackedLinear(torch.autograd.Function):
    """Each pass decodes one expert at a time, and only those that have rows."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        bias: torch.Tensor | None,
        weight: PackedMatrices,
        counts: list[int],
    ) -> torch.Tensor:
        ctx.weight, ctx.counts = weight, counts
        out = rows.new_empty(len(rows), weight.shape[1])
        pairs = zip(rows.split(counts), out.split(counts), strict=True)
        for expert, (given, into) in enumerate(pairs):
            if counts[expert]:
                matrix = weight.of_experts(slice(expert, expert + 1)).decode()[0]
                into.copy_(F.linear(given, matrix, None if bias is None else bias[expert]))
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_rows = of_bias = None
        if ctx.needs_input_grad[0]:
            of_rows = _PackedLinear.apply(grad, None, ctx.weight.mT, ctx.counts)
        if ctx.needs_input_grad[1]:
            of_bias = torch.stack([each.sum(dim=0) for each in grad.split(ctx.counts)])
        return of_rows, of_bias, None, None


def _per_expert_in_fp8(
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    counts: list[int],
    bias_factors: torch.Tensor,
) -> torch.Tensor:
    """In float32, rounded only where the kernels round: a last bit can tip a value in FP8."""
    weight = _as_autocast(weight)
    pairs = zip(rows.split(counts), weight.unbind(), strict=True)
    out = torch.cat([blockwise.linear(*pair) for pair in pairs])
    if bias is not None:
        parts = zip(bias_factors.float().split(counts), _as_autocast(bias).float(), strict=True)
        out = out + torch.cat([factors * each for factors, each in parts])
    return blockwise.rounded(out, weight.dtype)


def _as_autocast(tensor: torch.Tensor) -> torch.Tensor:
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor
