"""Replacing the experts of Megatron's specs, as each layer is built.

The config is known only then, and some specs are made as Megatron is imported.
"""

import copy
import functools
import warnings
from typing import Any

from megatron.core.transformer.moe import experts as own
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec

from moeconf_kernels.megatron.experts import FusedExperts, obstacle_to

_STOCK_LINEARS = (
    "megatron.core.tensor_parallel.layers",
    "megatron.core.extensions.transformer_engine",
)


def register() -> None:
    build, number = MoELayer.__init__, MoELayer.set_layer_number
    if hasattr(build, "fuses_experts"):
        return

    @functools.wraps(build)
    def build_fused(
        self: Any, config: Any, submodules: Any = None, *args: Any, **named: Any
    ) -> None:
        build(self, config, submodules and _with_our_experts(submodules, config), *args, **named)
        _tell_experts_their_layer(self)

    @functools.wraps(number)
    def number_with_experts(self: Any, layer_number: int) -> None:
        number(self, layer_number)
        _tell_experts_their_layer(self)

    build_fused.fuses_experts = True  # type: ignore[attr-defined]
    MoELayer.__init__, MoELayer.set_layer_number = build_fused, number_with_experts


def _tell_experts_their_layer(layer: Any) -> None:
    """Megatron tells only the router, and `first_last_layers_bf16` depends on it."""
    if isinstance(layer.experts, FusedExperts):
        layer.experts.layer_number = layer.layer_number
        layer.experts.is_mtp_layer = getattr(layer, "is_mtp_layer", False)


def _with_our_experts(submodules: Any, config: Any) -> Any:
    experts, parts = _unwrap(submodules.experts)
    if isinstance(experts, type) and issubclass(experts, FusedExperts):
        return submodules
    if reason := obstacle_to(config) or _foreign_part(experts, parts):
        _warn_once(reason)
        return submodules
    submodules = copy.copy(submodules)  # other layers share the spec
    submodules.experts = FusedExperts
    return submodules


def _unwrap(builder: Any) -> tuple[Any, Any]:
    """The class that it builds, and that class's submodules."""
    if isinstance(builder, ModuleSpec):
        return builder.module, builder.submodules
    if isinstance(builder, functools.partial):
        return builder.func, builder.keywords.get("submodules")
    return builder, None


def _foreign_part(experts: Any, parts: Any) -> str | None:
    """A class of somebody else's may compute anything."""
    if experts not in (own.TEGroupedMLP, own.SequentialMLP):
        return f"the spec's experts are {getattr(experts, '__name__', experts)}"
    for name in "linear_fc1", "linear_fc2":
        linear = _unwrap(getattr(parts, name, None))[0]
        if linear is not None and getattr(linear, "__module__", None) not in _STOCK_LINEARS:
            return f"the experts' {name} in the spec is {getattr(linear, '__name__', linear)}"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"moeconf leaves Megatron's own experts in place: {reason}.", stacklevel=4)
