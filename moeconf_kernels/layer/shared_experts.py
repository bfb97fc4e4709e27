"""The experts that see every token, held as one MLP."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moeconf import TransformerConfig
from moeconf_kernels.layer.activations import activation_of
from moeconf_kernels.layer.inputs import autocast
from moeconf_kernels.layer.state.initialization import Initializer, empty_parameter


class SharedExperts(nn.Module):
    """Every rank holds all of it."""

    fused_op: Callable[..., Tensor] | None

    def __init__(self, config: TransformerConfig, intermediate_size: int) -> None:
        super().__init__()
        self.activation = activation_of(config)
        fc1_size = (2 if config.gated_linear_unit else 1) * intermediate_size
        self.w1 = empty_parameter(config, fc1_size, config.hidden_size)
        self.w2 = empty_parameter(config, config.hidden_size, intermediate_size)
        gated = config.moe_shared_expert_gate
        self.gate_weight = empty_parameter(config, 1, config.hidden_size) if gated else None

    def initialize(self, initializer: Initializer) -> None:
        initializer.fill(self.w1)
        initializer.fill(self.w2, output=True)
        initializer.fill(self.gate_weight)

    def forward(self, x: Tensor) -> Tensor:
        gate = None if self.gate_weight is None else F.linear(x, self.gate_weight).sigmoid()
        if self.fused_op is None:
            y = F.linear(self.activation(F.linear(x, self.w1)), self.w2)
            return y if gate is None else y * gate
        # To the kernels it is one more expert, which every token chose.
        ids = x.new_zeros(x.shape[0], 1, dtype=torch.int64)
        weights = x.new_ones(x.shape[0], 1) if gate is None else gate
        w1, w2 = autocast(self.w1)[None], autocast(self.w2)[None]
        return self.fused_op(x, w1, w2, ids, weights, activation=self.activation)

    def extra_repr(self) -> str:
        return f"w1={list(self.w1.shape)}, gate={self.gate_weight is not None}"
