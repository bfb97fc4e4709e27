"""Weight initializers that can be compared, pickled and written to YAML."""

import dataclasses
from typing import TYPE_CHECKING

from moeconf.config.declare import NonNegativeFloat

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass(frozen=True)
class NormalInit:
    """Fills a tensor from a zero-mean normal distribution. In a file: `{std: 0.02}`."""

    std: NonNegativeFloat
    """Standard deviation of the distribution."""

    def __call__(self, tensor: "torch.Tensor") -> "torch.Tensor":
        import torch

        return torch.nn.init.normal_(tensor, mean=0.0, std=self.std)
