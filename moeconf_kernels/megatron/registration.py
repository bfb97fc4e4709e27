"""Giving the kernels to the experts of each MoE layer, as Megatron builds it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec

from moeconf_kernels.megatron import names
from moeconf_kernels.megatron.experts import FusedExperts, why_not_built
from moeconf_kernels.megatron.forward import FusedForward
from moeconf_kernels.megatron.notices import CannotFuse, warn_of_fallback
from moeconf_kernels.megatron.patching import wrap


def register(grouped_order: bool) -> None:
    wrap(MoELayer, "__init__", _build)
    wrap(MoELayer, "set_layer_number", _set_layer_number)
    if grouped_order:
        wrap(MoELayer, "__init__", _build_in_grouped_order)


def _build(build: Callable[..., None], layer: Any, *args: Any, **named: Any) -> None:
    build(layer, *args, **named)
    experts = layer.experts
    if isinstance(experts, SequentialMLP | TEGroupedMLP):
        _reduce_over_own_group(experts, layer.config)
    if not isinstance(experts, FusedExperts):
        _fuse(experts)
    _tell_experts_their_layer(layer)


def _fuse(experts: Any) -> None:
    forward = FusedForward(experts)
    if type(experts) in (SequentialMLP, TEGroupedMLP) and "forward" not in vars(experts):
        experts.forward, experts.ran_fused = forward, False
        if isinstance(experts, TEGroupedMLP):
            experts.register_load_state_dict_pre_hook(names.rename_to_grouped)
        else:
            experts.register_load_state_dict_pre_hook(names.rename_to_sequential)
    try:
        forward.check(experts)
    except CannotFuse as obstacle:
        warn_of_fallback(str(obstacle))


def _reduce_over_own_group(experts: Any, config: Any) -> None:
    """Without EP, Megatron up to 0.18 has DDP sum gradients of different ETP shards."""
    if config.expert_tensor_parallel_size != config.tensor_model_parallel_size:
        for parameter in experts.parameters():
            parameter.allreduce = False


def _set_layer_number(
    set_number: Callable[..., None], layer: Any, *args: Any, **named: Any
) -> None:
    set_number(layer, *args, **named)
    _tell_experts_their_layer(layer)


def _tell_experts_their_layer(layer: Any) -> None:
    """Megatron tells only the router, and `first_last_layers_bf16` depends on it."""
    if hasattr(layer.experts, "ran_fused"):
        layer.experts.layer_number = layer.layer_number
        layer.experts.is_mtp_layer = getattr(layer, "is_mtp_layer", False)


def _build_in_grouped_order(
    build: Callable[..., None], layer: Any, config: Any, submodules: Any, *args: Any, **named: Any
) -> None:
    """Build `FusedExperts` wherever moeconf 0.2.0 did so in place of the sequential experts."""
    if _class_of(submodules.experts) is SequentialMLP and not why_not_built(config):
        submodules = copy.copy(submodules)  # other layers share the spec
        submodules.experts = FusedExperts
    build(layer, config, submodules, *args, **named)


def _class_of(builder: Any) -> Any:
    if isinstance(builder, ModuleSpec):
        return builder.module
    return builder.func if isinstance(builder, functools.partial) else builder
