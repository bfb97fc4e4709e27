"""The activation that Megatron's experts apply under one of its own configs."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from torch import Tensor
from torch.nn import functional as F

from moeconf_kernels.activation import Activation, _soft_clamp

_NAMES = {
    F.silu: "silu",
    F.gelu: "gelu",
    F.relu: "relu",
    squared_relu: "squared_relu",
    quick_gelu: "quick_gelu",
}


def activation_of(config: Any) -> Callable[[Tensor], Tensor]:
    """An `Activation`, which the kernels fuse, unless the config brings a function of its own."""
    name, gated = _NAMES.get(config.activation_func), config.gated_linear_unit
    tanh_clamp = getattr(config, "activation_func_tanh_clamp_scale", None)
    offset, clamp = config.glu_linear_offset, config.activation_func_clamp_value
    if name and config.use_te_activation_func:  # TE has no clamp or offset, and approximates GELU
        return Activation("gelu_tanh" if name == "gelu" else name, gated)
    if gated and tanh_clamp is not None:
        linear = config.activation_func_tanh_clamp_scale_linear
        return Activation(linear_offset=offset, tanh_clamp=tanh_clamp, linear_tanh_clamp=linear)
    if name is None:
        return functools.partial(_unfused, config, tanh_clamp)
    if gated:
        return Activation(name, clamp=clamp, linear_offset=offset)
    return Activation(name, gated=False, tanh_clamp=tanh_clamp)


def _unfused(config: Any, tanh_clamp: float | None, hidden: Tensor) -> Tensor:
    function: Callable[[Tensor], Tensor] = config.activation_func
    if not config.gated_linear_unit:
        return function(_soft_clamp(hidden, tanh_clamp))
    gate, linear = hidden.chunk(2, dim=-1)
    if (limit := config.activation_func_clamp_value) is not None:
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
    return function(gate) * linear.add(config.glu_linear_offset)
