"""The wrappers by which Megatron Bridge and ms-swift's mcore-bridge add LoRA to grouped experts.

Like `stock`, this is asked in every forward pass, and raises `CannotFuse` for what is in the way.
"""

import inspect
from typing import Any

from torch import nn

from moeconf.model.megatron_experts import why_not_with_adapters
from moeconf_kernels.megatron import te
from moeconf_kernels.megatron.notices import CannotFuse
from moeconf_kernels.megatron.stock import Adapter, Unwrapped, identity, require_stock

_BRIDGE = "megatron.bridge.peft.utils"
_BRIDGE_WRAPPER = ("megatron.bridge.peft.lora_layers", "LoRALinear")
_BRIDGE_ADAPTERS = {
    (_BRIDGE, "ParallelLinearAdapter"),  # one for all experts
    (_BRIDGE, "GroupedExpertLinearAdapter"),  # one for each
    (_BRIDGE, "SharedOuterGroupedExpertAdapter"),  # fc1's A and fc2's B for all
}
_BRIDGE_FACTORS = {
    ("megatron.core.tensor_parallel.layers", "ColumnParallelLinear"),
    ("megatron.core.tensor_parallel.layers", "RowParallelLinear"),
    (_BRIDGE, "_GroupedExpertAdapterWeight"),
    (_BRIDGE, "PackedPerExpertLinear"),
}
_SWIFT_WRAPPER = ("mcore_bridge.tuners.lora", "LoraParallelLinear")
_SWIFT_FACTORS = {
    ("megatron.core.extensions.transformer_engine", name)
    for name in ("TEGroupedLinear", "TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear")
}

_KNOWN_SETTINGS = {
    # Megatron Bridge 0.3 to 0.8
    *("_adapter_enabled", "_base_returns_tuple", "_is_fc1", "activation", "adapter", "alpha"),
    *("config", "dim", "disable_sequence_parallel_comm", "dropout", "dropout_position"),
    *("expert_tp_group", "input_is_parallel", "is_expert", "linear_in", "linear_out"),
    *("num_local_experts", "replicate_adapter", "tp_group", "use_a2a", "weight"),
    "base_linear_name",
    # mcore-bridge 1.0 to 1.8
    *("active_adapters", "base_layer", "disable_adapters", "lora_A", "lora_B", "lora_dropout"),
    *("merged", "scaling"),
}
"""What the wrappers' and adapters' `forward` may read. Another name would be a new option."""
_known_classes: set[type] = set()


def unwrap(linear: Any, config: Any) -> Unwrapped | None:
    """None unless `linear` is one of the two wrappers."""
    kind = identity(type(linear))
    if kind not in (_BRIDGE_WRAPPER, _SWIFT_WRAPPER):
        return None
    if reason := why_not_with_adapters(config):
        raise CannotFuse(reason)
    _require_known("an expert's linear layer", linear, {kind})
    return _of_bridge(linear) if kind == _BRIDGE_WRAPPER else _of_swift(linear)


def _of_bridge(wrapper: Any) -> Unwrapped:
    base, adapter = wrapper.to_wrap, wrapper.adapter
    _require_known("the experts' adapter", adapter, _BRIDGE_ADAPTERS)
    _require_no_dropout(adapter.dropout)
    if type(adapter.activation) is not nn.Identity:
        raise CannotFuse("the experts' adapter has an activation between its factors")
    if not adapter.is_expert:
        raise CannotFuse("the experts' adapter is split over the ranks of the dense layers")
    if not wrapper._adapter_enabled:
        return Unwrapped(base, None, [base])
    a, b = adapter.linear_in, adapter.linear_out
    _require_plain_factors(a, b, _BRIDGE_FACTORS)
    called = [base, adapter, adapter.dropout, a, adapter.activation, b]
    return Unwrapped(base, Adapter(a, b, adapter.alpha / adapter.dim), called)


def _of_swift(wrapper: Any) -> Unwrapped:
    base = wrapper.base_layer
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if len(names) > 1:
        raise CannotFuse("several adapters are active on the experts")
    for name in names:
        _require_no_dropout(wrapper.lora_dropout[name])
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()  # as its own forward pass does
    if wrapper.disable_adapters or wrapper.merged or not names:
        return Unwrapped(base, None, [base])
    (name,) = names
    a, b = wrapper.lora_A[name], wrapper.lora_B[name]
    _require_plain_factors(a, b, _SWIFT_FACTORS)
    called = [base, wrapper.lora_dropout[name], a, b]
    return Unwrapped(base, Adapter(a, b, wrapper.scaling[name]), called)


def _require_known(role: str, module: Any, classes: set[tuple[str, str]]) -> None:
    require_stock(role, [module], classes)
    if type(module) in _known_classes:
        return
    for name in inspect.unwrap(type(module).forward).__code__.co_names:
        if name not in _KNOWN_SETTINGS and _is_setting(module, name):
            raise CannotFuse(f"this release's {type(module).__name__} has the option {name}")
    _known_classes.add(type(module))


def _is_setting(module: nn.Module, name: str) -> bool:
    tables = vars(module), module._modules, module._parameters, module._buffers
    is_property = isinstance(getattr(type(module), name, None), property)
    return is_property or any(name in table for table in tables)


def _require_no_dropout(dropout: nn.Module) -> None:
    """Also outside training, so that all passes of a job round alike."""
    if type(dropout) is not nn.Identity and not (type(dropout) is nn.Dropout and dropout.p == 0):
        raise CannotFuse("the experts' adapters have dropout, and only those without are fused")


def _require_plain_factors(a: Any, b: Any, classes: set[tuple[str, str]]) -> None:
    require_stock("a factor of the experts' adapter", [a, b], classes)
    for factor in a, b:
        if vars(factor).get("use_bias") or factor._parameters.get("bias") is not None:
            raise CannotFuse("the experts' adapters have a bias")
        if te.delays_wgrad(factor):
            raise CannotFuse("the weight gradients of the experts' adapters are delayed")
