"""The fused experts inside Hugging Face transformers, which is imported only on first use."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from moeconf_kernels.packed.formats import FormatName, format_named

NAME = "moeconf"
_STORED_VERSION = 1


def register_transformers() -> None:
    """Let transformers accept `experts_implementation="moeconf"`, and load packed models.

    A second call changes nothing.
    """
    try:
        from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise ImportError(
            f"register_transformers needs transformers 5.7 or later ({error}). Install moeconf "
            "with its transformers extra; in a checkout: pip install '.[transformers]'"
        ) from error
    from moeconf_kernels.hf.adapters import find_receiver
    from moeconf_kernels.hf.fallback import fp8_forward
    from moeconf_kernels.hf.forward import experts_forward
    from moeconf_kernels.hf.frozen.registration import register_quantizer
    from moeconf_kernels.peft_lora import take_adapters

    ExpertsInterface.register(NAME, experts_forward)
    # A name that either interface knows passes transformers' check, so both must answer to it.
    FP8ExpertsInterface.register(NAME, fp8_forward)
    register_quantizer(NAME, FrozenExpertsConfig)
    take_adapters(find_receiver)


@dataclasses.dataclass
class FrozenExpertsConfig:
    """As the `quantization_config` of `from_pretrained`, it freezes the experts in 4 or 8 bits.

    Float weights are packed while they load. A checkpoint that is already in the format keeps its
    bits. Making one calls `register_transformers`.

    Args:
        format: "nf4", "mxfp4" or "fp8".
    """

    format: FormatName
    quant_method = NAME

    def __post_init__(self) -> None:
        format_named(self.format)
        register_transformers()

    def __reduce__(self) -> tuple[type[Self], tuple[FormatName]]:
        """Register in the process that unpickles it too."""
        return type(self), (self.format,)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME, "format": self.format, "version": _STORED_VERSION}

    def get(self, key: str, default: Any = None) -> Any:
        """transformers takes it for a dictionary when it finds it in a model's config."""
        return self.to_dict().get(key, default)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        if (version := stored.get("version", _STORED_VERSION)) != _STORED_VERSION:
            raise ValueError(
                f"the model was saved in version {version} of moeconf's packed format, and this "
                f"release reads version {_STORED_VERSION}. Upgrade moeconf."
            )
        if unknown := stored.keys() - {"quant_method", "format", "version"}:
            raise ValueError(f"FrozenExpertsConfig has no setting {min(unknown)!r}")
        return cls(stored.get("format", ""))
