"""The router's own losses, which join the backward pass by themselves."""

from typing import Any

import torch
from torch import Tensor

from moeconf import TransformerConfig
from moeconf_kernels.layer.parallel.collectives import summed
from moeconf_kernels.layer.parallel.groups import Groups, size_of
from moeconf_kernels.layer.routing.accumulator import Accumulator, FixedDtypeModule

_BALANCING_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")


class RouterLosses(FixedDtypeModule):
    """The balancing losses and the z-loss. Tensors are [seq, batch, ...] unless stated."""

    def __init__(
        self, config: TransformerConfig, groups: Groups, balanced: bool, device: torch.device
    ) -> None:
        super().__init__()
        self.groups, self.top_k = groups, config.moe_router_topk
        self.per_token = config.calculate_per_token_loss
        self.coefficients = _balancing_coefficients(config) if balanced else {}
        self.balances = bool(self.coefficients)
        if config.moe_z_loss_coeff is not None:
            self.coefficients["z_loss"] = config.moe_z_loss_coeff
        self.scale = torch.ones((), dtype=torch.float32, device=device)
        self.values = Accumulator(len(self.coefficients), torch.float32, device)
        self.global_demand = Accumulator(config.num_moe_experts or 0, torch.int64, device)

    def balancing(self, shares: Tensor, demand: Tensor, valid: Tensor | None) -> dict[str, Tensor]:
        """This rank's part of each loss. `demand` [batch, E] counts unbiased top-k choices."""
        mass = (shares if valid is None else shares * valid).sum(dim=0)
        losses = {}
        if "aux_loss" in self.coefficients:
            counts = summed(demand.sum(dim=0), self.groups.sequence)
            losses["aux_loss"] = self._switch_loss(mass, counts, counts.sum() // self.top_k)
        if "seq_aux_loss" in self.coefficients:
            counts, batch = summed(demand, self.groups.sequence), torch.sym_max(demand.shape[0], 1)
            length = counts.sum() // (self.top_k * batch)
            losses["seq_aux_loss"] = self._switch_loss(mass, counts, length) / batch
        if "global_aux_loss" in self.coefficients:
            counts = summed(demand.sum(dim=0), *self.groups.holders)
            self.global_demand.add(counts)
            usual, tokens = self.global_demand.mean(), counts.sum() // self.top_k
            losses["global_aux_loss"] = self._switch_loss(mass, usual, tokens)
        return losses

    def _switch_loss(self, mass: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
        """E times the dot product of mean score and share of slots: 1 for an even load."""
        rate = (mass.shape[-1] / self.top_k) / tokens.clamp(min=1).float().square()
        return (mass * (counts * rate)).sum()

    def attach(
        self, weights: Tensor, logits: Tensor, valid: Tensor | None, losses: dict[str, Tensor]
    ) -> Tensor:
        """Add the z-loss to `losses`, log them all, and tie them to the gradient of `weights`."""
        sharing = size_of(self.groups.sequence)
        if "z_loss" in self.coefficients:
            losses = losses | {"z_loss": _z_loss(logits, valid) / sharing}
        # Each value is a part of a sum over ranks. Logged, it stands for the whole.
        parts = {"global_aux_loss": self.groups.ranks}
        self.values.add(torch.stack([losses[n].detach() * parts.get(n, sharing) for n in losses]))

        terms = {name: loss * self.coefficients[name] for name, loss in losses.items()}
        if self.per_token:  # the trainer divides every gradient by the number of tokens
            own = _token_count(logits, valid)
            shared = summed(own, self.groups.sequence)
            terms = {n: t * (own * sharing if n == "z_loss" else shared) for n, t in terms.items()}
        for term in terms.values():
            weights = _Attached.apply(weights, term, self.scale)
        return weights


def _balancing_coefficients(config: TransformerConfig) -> dict[str, float]:
    kinds, given = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    names: list[str] = [*kinds] if isinstance(kinds, list) else [kinds]
    values = given if isinstance(given, list) else [given] * len(names)
    found = {name: values[names.index(name)] for name in _BALANCING_LOSSES if name in names}
    return {name: value for name, value in found.items() if value}


def _z_loss(logits: Tensor, valid: Tensor | None) -> Tensor:
    upcast = logits.to(torch.promote_types(logits.dtype, torch.float32))
    squares = upcast.logsumexp(dim=-1, keepdim=True).square()
    total = (squares if valid is None else squares * valid).sum()
    return (total / _token_count(logits, valid).clamp(min=1)).float()


def _token_count(logits: Tensor, valid: Tensor | None) -> Tensor:
    return (torch.ones_like(logits[..., 0], dtype=torch.bool) if valid is None else valid).sum()


class _Attached(torch.autograd.Function):
    """Passes `carrier` through. When its gradient arrives, `loss` gets the gradient `scale`."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale  # not saved: a trainer may set it between forward and backward
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.scale.clone(), None
