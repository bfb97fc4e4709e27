"""Which part of the experts' weights one rank holds."""

import dataclasses

import torch
from torch import Tensor

from moeconf import TransformerConfig
from moeconf_kernels.layer.groups import Groups, rank_in, size_of

WIDTH_DIM = {"w1": 1, "w2": 2}
"""The dimension of each stacked weight that ETP splits. Experts with biases are never split."""


@dataclasses.dataclass(frozen=True)
class Share:
    """EP gives a rank consecutive experts, and ETP a slice of their width."""

    groups: Groups
    total: int
    """The number of experts in the whole layer."""
    width: int
    """This rank's part of one expert's width."""
    gated: bool

    @classmethod
    def of(cls, config: TransformerConfig, groups: Groups) -> "Share":
        width = (config.moe_ffn_hidden_size or 0) // size_of(groups.etp)
        return cls(groups, config.num_moe_experts or 0, width, config.gated_linear_unit)

    @property
    def product_width(self) -> int:
        """The rows of one expert's w1."""
        return self.halves("w1") * self.width

    @property
    def held(self) -> int:
        return self.total // size_of(self.groups.ep)

    @property
    def experts(self) -> slice:
        first = rank_in(self.groups.ep) * self.held
        return slice(first, first + self.held)

    def halves(self, name: str) -> int:
        """A gated w1 is two matrices, and a rank needs the same rows of both."""
        return 2 if self.gated and name == "w1" else 1

    def whole_shape(self, name: str, local: Tensor) -> tuple[int, ...]:
        shape = [self.total, *local.shape[1:]]
        if name in WIDTH_DIM:
            shape[WIDTH_DIM[name]] *= size_of(self.groups.etp)
        return tuple(shape)

    def slice_width(self, name: str, stacked: Tensor) -> Tensor:
        """This rank's slice of experts that have their full width."""
        if (etp := self.groups.etp) is None:
            return stacked
        dim = WIDTH_DIM[name]
        parts = torch.unflatten(stacked, dim, (self.halves(name), etp.size(), -1))
        return parts.select(dim + 1, etp.rank()).flatten(dim, dim + 1)
