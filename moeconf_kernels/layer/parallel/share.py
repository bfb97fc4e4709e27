"""Which part of the experts' weights one rank holds."""

import dataclasses

import torch
from torch import Tensor

from moeconf import TransformerConfig
from moeconf_kernels.layer.parallel.groups import Groups, rank_in, size_of

INTERMEDIATE_DIM = {"w1": 1, "w2": 2}
"""The dimension of each stacked weight that ETP splits. Experts with biases are never split."""


@dataclasses.dataclass(frozen=True)
class Share:
    """EP gives a rank consecutive experts, and ETP a slice of their intermediate size."""

    groups: Groups
    total: int
    """The number of experts in the whole layer."""
    intermediate_size: int
    """This rank's part of one expert's intermediate size."""
    gated: bool

    @classmethod
    def of(cls, config: TransformerConfig, groups: Groups) -> "Share":
        intermediate_size = (config.moe_ffn_hidden_size or 0) // size_of(groups.etp)
        return cls(groups, config.num_moe_experts or 0, intermediate_size, config.gated_linear_unit)

    @property
    def fc1_size(self) -> int:
        """The output size of the first GEMM: the rows of one expert's w1."""
        return self.halves("w1") * self.intermediate_size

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
        if name in INTERMEDIATE_DIM:
            shape[INTERMEDIATE_DIM[name]] *= size_of(self.groups.etp)
        return tuple(shape)

    def etp_slice(self, name: str, stacked: Tensor) -> Tensor:
        """This rank's slice of experts that have their whole intermediate size."""
        if (etp := self.groups.etp) is None:
            return stacked
        dim = INTERMEDIATE_DIM[name]
        parts = torch.unflatten(stacked, dim, (self.halves(name), etp.size(), -1))
        return parts.select(dim + 1, etp.rank()).flatten(dim, dim + 1)
