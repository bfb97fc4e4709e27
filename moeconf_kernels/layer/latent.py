"""Projections into and out of the smaller space in which latent experts work."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moeconf import TransformerConfig
from moeconf_kernels.layer.inputs import require_dtype
from moeconf_kernels.layer.state.initialization import Initializer, empty_parameter, params_dtype


class LatentProjections(nn.Module):
    def __init__(self, config: TransformerConfig, latent: int) -> None:
        super().__init__()
        hidden, bias, dtype = config.hidden_size, config.add_bias_linear, params_dtype(config)
        self.down = nn.Linear(hidden, latent, bias, dtype=dtype)
        self.norm = LatentNorm(config, latent) if config.moe_use_norm_before_up_proj else None
        self.up = nn.Linear(latent, hidden, bias, dtype=dtype)

    def initialize(self, initializer: Initializer) -> None:
        for linear in self.down, self.up:
            initializer.fill(linear.weight, output=linear is self.up)
            if linear.bias is not None:
                linear.bias.zero_()
        if self.norm is not None:
            self.norm.initialize()

    def project_down(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            require_dtype(x, self.down.weight)
        latent: Tensor = self.down(x)
        return latent

    def project_up(self, y: Tensor) -> Tensor:
        hidden: Tensor = self.up(y if self.norm is None else self.norm(y))
        return hidden


class LatentNorm(nn.Module):
    """LayerNorm or RMSNorm, whose gain may be stored less one."""

    def __init__(self, config: TransformerConfig, size: int) -> None:
        super().__init__()
        self.epsilon = config.layernorm_epsilon
        self.zero_centered = config.layernorm_zero_centered_gamma
        self.weight = empty_parameter(config, size)
        self.bias = empty_parameter(config, size) if config.normalization == "LayerNorm" else None

    def initialize(self) -> None:
        self.weight.fill_(0 if self.zero_centered else 1)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        # In half precision, adding the one would round a small stored gain away.
        dtype = torch.promote_types(x.dtype, torch.float32)
        gain = self.weight.to(dtype) + int(self.zero_centered)
        if self.bias is None:
            return F.rms_norm(x.to(dtype), gain.shape, gain, self.epsilon).to(x.dtype)
        shift = self.bias.to(dtype)
        return F.layer_norm(x.to(dtype), gain.shape, gain, shift, self.epsilon).to(x.dtype)
