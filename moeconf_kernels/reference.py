"""Routed experts in plain torch: the `torch` backend, and what the kernels are tested against."""

import torch
from torch.nn import functional as F

from moeconf_kernels.activation import Activation, ActivationLike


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
) -> torch.Tensor:
    """Compute what `fused_experts` does, one expert at a time, on any device."""
    if isinstance(activation, str):
        activation = Activation(activation)
    num_experts, (tokens, top_k) = w1.shape[0], expert_ids.shape
    ids = expert_ids.flatten().long()
    ids = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts)
    counts = torch.bincount(ids, minlength=num_experts + 1).tolist()[:num_experts]
    slots = ids.argsort(stable=True)[: sum(counts)]

    # Unlike plain indexing, an embedding sums its gradient in a fixed order on every device.
    hidden = _per_expert(F.embedding(slots // max(top_k, 1), x), w1, b1, counts)
    rows = _per_expert(activation(hidden), w2, b2, counts)

    # One row for each slot, then a sum: unlike index_add, this has a fixed order on a GPU.
    wide = torch.promote_types(rows.dtype, torch.float32)
    weighted = rows.to(wide) * weights.flatten()[slots, None].to(wide)
    by_slot = weighted.new_zeros(tokens * top_k, w2.shape[1]).index_put((slots,), weighted)
    return by_slot.view(tokens, top_k, w2.shape[1]).sum(dim=1).to(rows.dtype)


def _per_expert(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, counts: list[int]
) -> torch.Tensor:
    # Empty experts take part too, so that every rank has a gradient for every parameter.
    biases = [None] * len(counts) if bias is None else bias.unbind()
    parts = zip(rows.split(counts), weight.unbind(), biases, strict=True)
    return torch.cat([F.linear(*part) for part in parts])
