"""The dtype that a model computes in."""

from typing import Any

from moeconf.config.declare import DType


def flagged_dtype(c: Any) -> DType | None:
    """The dtype that `bf16` or `fp16` asks for, in a config or on a command line."""
    if c.bf16:
        return "bfloat16"
    return "float16" if c.fp16 else None


def working_dtype(c: Any) -> DType:
    """Megatron creates weights in `params_dtype`, and then casts the model as the flags ask."""
    return flagged_dtype(c) or c.params_dtype
