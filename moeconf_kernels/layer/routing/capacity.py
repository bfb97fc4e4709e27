"""A limit on the tokens that one expert takes from one rank."""

import math

import torch
from torch import Tensor

from moeconf import TransformerConfig


def within_capacity(
    chosen: Tensor, ids: Tensor, weights: Tensor, factor: float, config: TransformerConfig
) -> Tensor:
    """[..., E]: the tokens for which each expert has room, whether or not they chose it."""
    experts = chosen.shape[-1]
    tokens = chosen.numel() // experts
    capacity = math.ceil(tokens * config.moe_router_topk / experts * factor)
    if capacity > tokens:
        return torch.ones_like(chosen)
    if config.moe_token_drop_policy == "probs":
        priority = weights.new_zeros(chosen.shape).scatter_(-1, ids, weights.detach())
    else:
        priority = chosen.int()
    # Ties, which are all there is to `position`, fall as in Megatron only with this very call.
    admitted = priority.flatten(0, -2).topk(capacity, dim=0, sorted=False).indices
    room = chosen.new_zeros(tokens, experts).scatter_(0, admitted, True)
    return room.view(chosen.shape)
