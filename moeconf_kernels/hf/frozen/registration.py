"""Make the quantizer known, and let it take over checkpoints that bring a config of their own."""

import functools
from collections.abc import Callable
from typing import Any

from transformers.quantizers import auto

from moeconf_kernels.hf.frozen.errors import require_format
from moeconf_kernels.hf.frozen.quantizer import FrozenExpertsQuantizer

_FP8_BLOCK = [128, 128]


def register_quantizer(name: str, config_class: type) -> None:
    if name in auto.AUTO_QUANTIZER_MAPPING:
        return
    auto.register_quantizer(name)(FrozenExpertsQuantizer)
    # transformers' function for this wants a subclass of its own, and moeconf imports without it.
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[name] = config_class
    merge = _preferring(config_class, auto.AutoHfQuantizer.merge_quantization_configs)
    auto.AutoHfQuantizer.merge_quantization_configs = staticmethod(merge)  # type: ignore[method-assign]


def _preferring(config_class: Any, own_merge: Callable[..., Any]) -> Callable[..., Any]:
    """transformers refuses any config of another class than the checkpoint's, and has no hook."""

    @functools.wraps(own_merge)
    def merge(quantization_config: Any, quantization_config_from_args: Any) -> Any:
        asked = quantization_config_from_args
        if not isinstance(asked, config_class):
            return own_merge(quantization_config, asked)
        is_dict = isinstance(quantization_config, dict)
        stored = quantization_config if is_dict else quantization_config.to_dict()
        require_format("the checkpoint", _format_of(stored, config_class), asked.format)
        return asked

    return merge


def _format_of(stored: dict[str, Any], config_class: Any) -> str:
    method = stored.get("quant_method", "bitsandbytes")  # its oldest configs name no method
    method = getattr(method, "value", method)
    if method == config_class.quant_method:
        return str(config_class.from_dict(stored).format)
    if method == "fp8":
        block = stored.get("weight_block_size", _FP8_BLOCK)
        if block is None or list(block) != _FP8_BLOCK:
            raise ValueError(
                f"the checkpoint's FP8 has weight_block_size={block}, and FrozenExpertsConfig "
                f"reads only {_FP8_BLOCK}. Load the model's bfloat16 checkpoint."
            )
    elif method != "mxfp4":
        raise ValueError(
            f"the checkpoint is quantized with {method}, and FrozenExpertsConfig reads only float "
            "weights, MXFP4 and block FP8. Load the model's bfloat16 checkpoint."
        )
    return str(method)
