"""Choose each token's experts, and keep their load even."""

from typing import NamedTuple

import torch
from torch import Tensor

from moeconf import TransformerConfig
from moeconf_kernels.layer.inputs import per_token, require_device
from moeconf_kernels.layer.parallel.collectives import all_gather, summed
from moeconf_kernels.layer.parallel.groups import Groups
from moeconf_kernels.layer.routing import selection
from moeconf_kernels.layer.routing.accumulator import (
    Accumulator,
    FixedDtypeModule,
    backward_may_follow,
)
from moeconf_kernels.layer.routing.balancing import RouterLosses
from moeconf_kernels.layer.routing.capacity import within_capacity
from moeconf_kernels.layer.routing.gating import ROUTER_DTYPES, gate
from moeconf_kernels.layer.state.initialization import empty_parameter

NO_EXPERT = -1


class Routing(NamedTuple):
    """Two [tokens, top-k] tensors. A dropped slot has the id `NO_EXPERT`."""

    expert_ids: Tensor
    weights: Tensor


class Statistics(NamedTuple):
    """What the router saw in the training micro-batches of the current step."""

    losses: dict[str, Tensor]
    """The mean of each loss that is on, before its coefficient."""
    tokens_per_expert: Tensor


class Router(FixedDtypeModule):
    """Megatron's top-k router. Inside it, tensors are [seq, batch, ...]."""

    expert_bias: Tensor | None
    qb_beta: Tensor | None
    tid2eid: Tensor | None

    def __init__(
        self,
        config: TransformerConfig,
        groups: Groups,
        layer_number: int,
        batch_first: bool,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.config, self.groups, self.batch_first = config, groups, batch_first
        self.num_experts = experts = config.num_moe_experts or 0
        self.top_k = config.moe_router_topk
        self.weight = empty_parameter(config, experts, config.hidden_size)
        self.bias = empty_parameter(config, experts) if config.add_bias_linear else None

        hashed = layer_number <= config.moe_num_hash_layers
        biased = config.moe_router_enable_expert_bias and not hashed
        quantiles = config.moe_router_load_balancing_type == "quantile_balancing"
        for name, wanted in ("expert_bias", biased), ("qb_beta", quantiles):
            self.register_buffer(
                name, torch.empty(experts, dtype=torch.float32) if wanted else None
            )
        table = (config.hash_moe_vocab_size or 0, self.top_k)
        self.register_buffer("tid2eid", torch.empty(table, dtype=torch.int32) if hashed else None)

        self.losses = RouterLosses(config, groups, balanced=not hashed, device=device)
        self.load = Accumulator(experts, torch.int64, device)
        self.thresholds = Accumulator(experts, torch.float32, device)
        same_on_all_ranks = torch.Generator().manual_seed(layer_number)
        skew = torch.randn(experts, generator=same_on_all_ranks, dtype=torch.float32, device="cpu")
        self.fixed_skew = skew.to(device)

    def reset_buffers(self) -> None:
        for bias in self.expert_bias, self.qb_beta:
            if bias is not None:
                bias.zero_()
        if (table := self.tid2eid) is not None:
            tokens, slots = (torch.arange(size, device=table.device) for size in table.shape)
            table.copy_((tokens[:, None] + slots) % self.num_experts)

    def forward(
        self, x: Tensor, padding_mask: Tensor | None = None, input_ids: Tensor | None = None
    ) -> Routing:
        """Takes the layer's arguments. The rows of the result follow `x.flatten(0, -2)`."""
        require_device("x", x, self.weight.device)
        padding = per_token("padding_mask", padding_mask, x, self.batch_first)
        valid = None if padding is None else ~padding.bool().unsqueeze(-1)
        logits = self._logits(x)
        if x.dim() == 2 or self.batch_first:
            logits = logits.unsqueeze(1) if x.dim() == 2 else logits.transpose(0, 1)

        ids, weights = self._route(logits, valid, self._hashed_ids(x, input_ids))
        if x.dim() == 3 and self.batch_first:
            ids, weights = ids.transpose(0, 1), weights.transpose(0, 1)
        return Routing(ids.flatten(0, 1), weights.flatten(0, 1))

    def _logits(self, x: Tensor) -> Tensor:
        config, rows = self.config, x.flatten(0, -2)
        if (jitter := config.moe_input_jitter_eps) is not None:
            rows = rows * torch.empty_like(rows).uniform_(1 - jitter, 1 + jitter)
        logits = gate(rows, self.weight, self.bias, ROUTER_DTYPES[config.moe_router_dtype])
        if _is_forced(config):  # the values are noise, but the gradient still reaches the weight
            logits = torch.randn_like(logits) + (logits - logits.detach())
        if spread := config.moe_router_force_biased:
            skew = self.fixed_skew if spread < 0 else self._fresh_skew()
            logits = logits + (abs(spread) * skew).to(logits.dtype)
        return logits.view(*x.shape[:-1], self.num_experts)

    def _fresh_skew(self) -> Tensor:
        first = all(group.rank() == 0 for group in self.groups.holders)
        return summed(torch.randn_like(self.fixed_skew) * first, *self.groups.holders)

    def _hashed_ids(self, x: Tensor, input_ids: Tensor | None) -> Tensor | None:
        tokens = per_token("input_ids", input_ids, x, self.batch_first)
        if self.tid2eid is None or _is_forced(self.config):
            return None
        if tokens is None or tokens.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                "this layer routes by token id (moe_num_hash_layers), so it needs input_ids, "
                "as int32 or int64"
            )
        return self.tid2eid.index_select(0, tokens.flatten()).view(*tokens.shape, self.top_k).long()

    def _route(self, logits: Tensor, valid: Tensor | None, hashed: Tensor | None) -> Routing:
        config, learning = self.config, self.training and backward_may_follow()
        scores = selection.scores_of(logits, config)
        if config.moe_router_load_balancing_type == "sinkhorn" and self.tid2eid is None:
            ids, weights = selection.sinkhorn_routing(logits, self.top_k, self.training)
        else:
            ids = self._choose(logits, scores, valid, learning) if hashed is None else hashed
            weights = selection.weights_of(scores, ids, config)
        weights = weights.to(logits.dtype)

        factor = config.moe_expert_capacity_factor
        if not learning and factor is None:
            return Routing(self._without_padding(ids, valid), weights)
        taken = selection.as_map(ids, self.num_experts)
        if factor is None:
            ids = self._without_padding(ids, valid)
        else:
            room = within_capacity(taken, ids, weights, factor, config)
            ids = ids.masked_fill(~room.gather(-1, ids), NO_EXPERT)
            taken = room if config.moe_pad_expert_input_to_capacity else taken & room
        if learning:
            weights = self._learn(logits, scores, weights, _count(taken, valid), valid)
        return Routing(ids, weights)

    def _choose(
        self, logits: Tensor, scores: Tensor, valid: Tensor | None, learning: bool
    ) -> Tensor:
        config = self.config
        if self.tid2eid is not None:
            return selection.top_k(logits, self.top_k)
        if self.qb_beta is not None:
            if valid is not None:
                raise ValueError("quantile balancing takes no padding_mask")
            if learning:
                self._note_thresholds(logits.detach().float().flatten(0, 1), self.qb_beta)
            return selection.top_k(logits.float() - self.qb_beta, self.top_k)
        if self.expert_bias is not None:
            scores = scores.detach() + self.expert_bias
        if kept := config.moe_router_group_topk:
            groups = config.moe_router_num_groups or 1
            return selection.top_k_in_groups(scores, self.top_k, groups, kept)
        return selection.top_k(scores, self.top_k)

    def _note_thresholds(self, logits: Tensor, current: Tensor) -> None:
        if self.groups.sequence is not None:
            logits = all_gather(logits, self.groups.sequence)
        if logits.shape[0]:
            self.thresholds.add(selection.fair_thresholds(logits, current, self.top_k))

    def _without_padding(self, ids: Tensor, valid: Tensor | None) -> Tensor:
        """Of Megatron's transports, dropless HybridEP alone keeps padding from the experts."""
        transport = self.config.moe_token_dispatcher_type, self.config.moe_flex_dispatcher_backend
        if valid is None or transport != ("flex", "hybridep"):
            return ids
        return ids.masked_fill(~valid, NO_EXPERT)

    def _learn(
        self, logits: Tensor, scores: Tensor, weights: Tensor, load: Tensor, valid: Tensor | None
    ) -> Tensor:
        """Count the load [batch, E], and tie the router's losses to `weights`."""
        self.load.add(load.sum(dim=0))
        if not self.losses.coefficients:
            return weights
        config, losses = self.config, {}
        if self.losses.balances:
            demand = load
            steered = self.expert_bias is not None or config.moe_router_group_topk
            if steered or config.moe_expert_capacity_factor is not None:
                unsteered = selection.top_k(scores, self.top_k)
                demand = _count(selection.as_map(unsteered, self.num_experts), valid)
            losses = self.losses.balancing(selection.shares_of(scores, config), demand, valid)
        return self.losses.attach(weights, logits, valid, losses)

    def statistics(self, all_ranks: bool) -> Statistics:
        groups, ranks = (self.groups.holders, self.groups.ranks) if all_ranks else ((), 1)
        means = summed(self.losses.values.mean(), *groups) / ranks
        losses = dict(zip(self.losses.coefficients, means.unbind(), strict=True))
        return Statistics(losses, summed(self.load.total.clone(), *groups))

    def finish_step(self) -> None:
        holders = self.groups.holders
        if self.expert_bias is not None:
            load = summed(self.load.total, *holders)
            underused = (load.sum() - load * self.num_experts).sign().float()
            self.expert_bias += underused * self.config.moe_router_bias_update_rate
        if self.qb_beta is not None:
            count = summed(self.thresholds.count, *holders)
            seen = summed(self.thresholds.total, *holders) / count
            blend = seen.lerp(self.qb_beta, self.config.moe_router_quantile_balancing_ema)
            self.qb_beta.copy_(torch.where(count > 0, blend - blend.mean(), self.qb_beta))
        for module in self.modules():
            if isinstance(module, Accumulator):
                module.clear()

    def extra_repr(self) -> str:
        score = self.config.moe_router_score_function
        return f"top {self.top_k} of {self.num_experts} by {score}"


def is_random(config: TransformerConfig) -> bool:
    return _is_forced(config) or config.moe_input_jitter_eps is not None


def _is_forced(config: TransformerConfig) -> bool:
    """Whether noise replaces the logits, for benchmarks."""
    return config.moe_router_force_load_balancing or config.moe_router_force_biased is not None


def _count(taken: Tensor, valid: Tensor | None) -> Tensor:
    """Tokens per sequence and expert."""
    return (taken if valid is None else taken & valid).sum(dim=0)
