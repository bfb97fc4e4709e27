"""What PEFT cannot do with packed weights: build W + BA, for one call or for good."""

import functools
from collections.abc import Callable
from typing import Any

from moeconf_kernels.packed import PackedExperts
from moeconf_kernels.peft_lora.factors import unmerged_adapters


def refuse_sum(wrapper: Any, obstacle: str) -> None:
    if _wraps_packed(wrapper) and unmerged_adapters(wrapper):
        raise RuntimeError(
            f"the adapter of the packed {wrapper.parameter_name} cannot run: {obstacle}. PEFT "
            "would have to add it to the weight, which only works after model.dequantize()."
        )


def refuse_merging(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method of one of PEFT's modules, for as long as no packed weight in it has an adapter."""

    @functools.wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(_wraps_packed(module) for module in self.modules()):
            raise RuntimeError(
                "an adapter cannot be merged into packed experts, since rounding would undo most "
                "of it. Call model.dequantize() first. Or save the adapter, load the original "
                "model without FrozenExpertsConfig, and merge there with "
                "PeftModel.from_pretrained(model, adapter).merge_and_unload()."
            )
        return method(self, *args, **kwargs)

    return checked


def _wraps_packed(module: Any) -> bool:
    if not hasattr(type(module), "get_param"):  # it is no `ParamWrapper`
        return False
    # `get_param` would compute the sum once more, where an outer wrapper has set one up.
    return isinstance(module.get_base_layer()._parameters.get(module.parameter_name), PackedExperts)
