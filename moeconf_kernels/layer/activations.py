"""The activation that a config describes."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from moeconf import TransformerConfig
from moeconf_kernels.activation import Activation


def activation_of(config: TransformerConfig) -> Callable[[Tensor], Tensor]:
    """An `Activation`, which the kernels fuse, unless the config brings a function of its own."""
    function, gated = config.activation_func, config.gated_linear_unit
    tanh_clamp = config.activation_func_tanh_clamp_scale
    clamp = config.activation_func_clamp_value if gated else None
    offset = config.glu_linear_offset if gated else 0.0
    if not isinstance(function, str):
        return OwnActivation(function, gated, clamp, offset, tanh_clamp)
    if config.use_te_activation_func:  # TE has no clamp or offset, and approximates GELU
        return Activation("gelu_tanh" if function == "gelu" else function, gated)
    return Activation(
        function,
        gated,
        clamp=clamp,
        linear_offset=offset,
        tanh_clamp=tanh_clamp,
        linear_tanh_clamp=config.activation_func_tanh_clamp_scale_linear,
    )


@dataclasses.dataclass(frozen=True)
class OwnActivation:
    """The config's own function, with the gate and the clamps around it."""

    function: Callable[[Tensor], Tensor]
    gated: bool
    clamp: float | None
    linear_offset: float
    tanh_clamp: float | None

    def __call__(self, hidden: Tensor) -> Tensor:
        if scale := self.tanh_clamp:
            hidden = (scale * (hidden.float() / scale).tanh()).to(hidden.dtype)
        if not self.gated:
            return self.function(hidden)
        gate, linear = hidden.chunk(2, dim=-1)
        if limit := self.clamp:
            gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
        return self.function(gate) * (linear + self.linear_offset)
