"""The precision in which a checkpoint's weights are stored."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moeconf.model.rollout import Precision

_BLOCKS = [128, 128]


def stored_precision(config: Mapping[str, Any]) -> "Precision":
    """A method that is not known counts as the narrowest, so that it causes no false error."""
    text = config.get("text_config")
    holder = text if isinstance(text, dict) and "quantization_config" in text else config
    settings = holder.get("quantization_config")
    if not isinstance(settings, dict):
        return "model"
    method = settings.get("quant_method")
    if "fp4" in (holder.get("expert_dtype"), settings.get("expert_dtype")):
        return "fp4 and fp8" if method == "fp8" else "fp4"
    if method == "fp8":
        # The catalogue's entries give only the method.
        blocks = settings.get("weight_block_size", _BLOCKS if len(settings) == 1 else None)
        return "fp8" if blocks == _BLOCKS else "plain fp8"
    return "fp4" if method == "mxfp4" else "int4"
