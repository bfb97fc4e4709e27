"""The adapters of one of PEFT's `ParamWrapper`s."""

from typing import Any

from torch import nn

from moeconf_kernels.fused.experts import DTYPES
from moeconf_kernels.lora import LoRA


def unmerged_adapters(wrapper: Any) -> list[str]:
    """The names of the adapters that the wrapper would add to its weight now."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def why_not_plain(wrapper: Any, names: list[str]) -> str | None:
    """What makes these adapters more than one `LoRA`, if anything."""
    if len(names) > 1:
        return "several adapters are active"
    name = names[0]
    if name in wrapper.lora_variant:
        return "the adapter is a variant of LoRA, such as DoRA"
    if type(wrapper.lora_dropout[name]) is not nn.Identity:
        return "the adapter has dropout"
    if wrapper.lora_bias[name]:
        return "the adapter has a bias"
    if wrapper.num_experts == 1:
        return "PEFT lays out the adapter of a single expert differently"
    if not isinstance(wrapper.scaling[name], (int, float)):
        return "the adapter's scaling is not a number"
    for factor in wrapper.lora_A[name].weight, wrapper.lora_B[name].weight:
        if factor.dtype not in DTYPES:
            return f"the kernels do not take {factor.dtype} adapters"
        if factor.dim() != 2 or hasattr(factor, "__tensor_flatten__"):
            return "the adapter is sharded or quantized"
    return None


def lora_of(wrapper: Any, name: str, is_transposed: bool) -> LoRA:
    """Views of the adapter's parameters, for the weight as stored or for its transpose."""
    a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    experts, scale = wrapper.num_experts, wrapper.scaling[name]
    # The experts come first in A's rows, but last in B's columns.
    a = a.view(experts, -1, a.shape[1])
    b = b.view(b.shape[0], -1, experts).permute(2, 0, 1)
    # Before 0.19, PEFT took every stacked weight for [experts, in, out].
    adds_b_times_a = getattr(wrapper, "_did_swap_in_out_features", False)
    if adds_b_times_a == is_transposed:
        return LoRA(b.mT, a.mT, scale)
    return LoRA(a, b, scale)
