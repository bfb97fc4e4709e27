"""The fused experts as an experts implementation of Hugging Face transformers."""

NAME = "moeconf"


def register_transformers() -> None:
    """Let transformers accept `experts_implementation="moeconf"`. A second call changes nothing."""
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
    from moeconf_kernels.peft_lora import take_adapters

    ExpertsInterface.register(NAME, experts_forward)
    # A name that either interface knows passes transformers' check, so both must answer to it.
    FP8ExpertsInterface.register(NAME, fp8_forward)
    take_adapters(find_receiver)
