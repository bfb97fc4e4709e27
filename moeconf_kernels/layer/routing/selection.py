"""From logits to chosen experts and their weights. Experts are always the last dimension."""

import torch
from torch import Tensor
from torch.nn import functional as F

from moeconf import TransformerConfig

_TINY = 1e-20
_SINKHORN_TOLERANCE, _SINKHORN_TINY = 1e-4, 1e-8


def top_k(scores: Tensor, k: int) -> Tensor:
    """The ids of each token's k best scores, in no particular order."""
    return scores.detach().topk(k, dim=-1, sorted=False).indices


def top_k_in_groups(scores: Tensor, k: int, groups: int, kept_groups: int) -> Tensor:
    """`top_k` within the best groups. A group is as good as its k // kept_groups best experts."""
    grouped = scores.detach().unflatten(-1, (groups, scores.shape[-1] // groups))
    merit = grouped.gather(-1, top_k(grouped, k // kept_groups)).sum(dim=-1)
    kept = as_map(top_k(merit, kept_groups), groups)
    return top_k(grouped.masked_fill(~kept.unsqueeze(-1), -torch.inf).flatten(-2), k)


def as_map(ids: Tensor, size: int) -> Tensor:
    """[..., size]: whether each number is among `ids`."""
    return ids.new_zeros((*ids.shape[:-1], size), dtype=torch.bool).scatter_(-1, ids, True)


def scores_of(logits: Tensor, config: TransformerConfig) -> Tensor:
    """What experts are ranked by."""
    if config.moe_router_score_function == "sigmoid":
        return logits.float().sigmoid()
    if config.moe_router_score_function == "sqrtsoftplus":
        return F.softplus(logits.float()).sqrt()
    return logits.softmax(-1, dtype=torch.float32) if config.moe_router_pre_softmax else logits


def shares_of(scores: Tensor, config: TransformerConfig) -> Tensor:
    """Scores as fractions that add up to one."""
    if config.moe_router_score_function != "softmax":
        return scores / (scores.sum(dim=-1, keepdim=True) + _TINY)
    return scores if config.moe_router_pre_softmax else scores.softmax(-1, dtype=torch.float32)


def weights_of(scores: Tensor, ids: Tensor, config: TransformerConfig) -> Tensor:
    """How much each chosen expert's output counts."""
    weights = scores.gather(-1, ids)
    if config.moe_router_score_function == "softmax" or config.moe_router_topk > 1:
        weights = shares_of(weights, config)
    factor = config.moe_router_topk_scaling_factor
    return weights * factor if factor else weights


def sinkhorn_routing(logits: Tensor, k: int, training: bool) -> tuple[Tensor, Tensor]:
    """Ids and weights. Only training evens out the load, and only in the choice of experts."""
    scores = logits.sigmoid() if k == 1 else logits.softmax(-1, dtype=torch.float32)
    ranked = _sinkhorn(logits.detach().float().flatten(0, -2)) if training else scores
    ids = top_k(ranked.reshape(logits.shape), k)
    return ids, scores.gather(-1, ids)


# An op of its own, because the number of rounds depends on the data.
@torch.library.custom_op("moeconf::sinkhorn", mutates_args=())
def _sinkhorn(logits: Tensor) -> Tensor:
    """Scale the rows and columns of exp(logits) until each kind has equal sums."""
    tokens, experts = logits.shape
    mass = logits.contiguous().exp()
    by_expert = mass.new_ones(experts)
    while tokens:
        by_token = 1 / tokens / ((mass * by_expert).sum(dim=1, keepdim=True) + _SINKHORN_TINY)
        before = by_expert
        by_expert = 1 / experts / ((mass * by_token).sum(dim=0) + _SINKHORN_TINY)
        if not (by_expert - before).abs().mean() > _SINKHORN_TOLERANCE:  # NaN ends it too
            return mass * by_expert * by_token
    return mass


@_sinkhorn.register_fake
def _(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


def fair_thresholds(logits: Tensor, thresholds: Tensor, k: int) -> Tensor:
    """For quantile balancing: what to subtract from each expert's logits [T, E] so that it would
    get its fair share of these tokens, while the others keep `thresholds`."""
    tokens, experts = logits.shape
    runner_up = (logits - thresholds).topk(k + 1, dim=1).values[:, -1:]
    return (logits - runner_up).topk(tokens * k // experts + 1, dim=0).values[-1]
