"""Which layers run their routed experts in FP8, and what the FP8 experts cannot do.

The conditions read Megatron's own config as well as ours.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from moeconf.model.kernel_families import TUNED_FOR_FP8, name_gpus

BLOCK = 128
"""So many values along a GEMM's sum share a scale. In a weight, a square of this side does."""


class Limit(NamedTuple):
    fields: tuple[str, ...]
    lack: str
    when: Callable[[Any], object]
    edit: dict[str, Any] | None = None
    """What lifts it; by default, the fields' defaults."""


def is_blockwise(c: Any) -> bool:
    return bool(c.fp8 == "e4m3" and c.fp8_recipe == "blockwise")


def recipe_of(c: Any, layer_number: int) -> Literal["blockwise"] | None:
    """Layers count from 1."""
    at_an_end = not (
        c.num_layers_at_start_in_bf16 < layer_number <= c.num_layers - c.num_layers_at_end_in_bf16
    )
    return "blockwise" if is_blockwise(c) and not (c.first_last_layers_bf16 and at_an_end) else None


def why_not_on(c: Any, capability: tuple[int, int] | None) -> str | None:
    """What keeps the FP8 kernels off a GPU. One that is not known may have them."""
    if not is_blockwise(c) or capability is None or capability in TUNED_FOR_FP8:
        return None
    major, minor = capability
    return (
        f"fp8 is e4m3, but the FP8 kernels need {name_gpus(TUNED_FOR_FP8)}, not sm_{major}{minor}"
    )


def _input_size(c: Any) -> int:
    size: int = getattr(c, "moe_latent_size", None) or c.hidden_size
    return size


LIMITS = (
    Limit(
        ("fp8", "fp8_param", "fp8_recipe", "fp8_recipe_attrs"),
        "FP8 formats other than e4m3",
        lambda c: c.fp8 not in (None, "e4m3"),
    ),
    Limit(
        ("fp8_recipe",),
        "FP8 recipes other than blockwise",
        lambda c: c.fp8 == "e4m3" and not is_blockwise(c),
        {"fp8_recipe": "blockwise"},
    ),
    Limit(("fp8_param",), "parameters stored in FP8", lambda c: is_blockwise(c) and c.fp8_param),
    Limit(
        ("fp8_recipe_attrs",),
        "changes to the blockwise recipe",
        lambda c: is_blockwise(c) and getattr(c, "fp8_recipe_attrs", None),
    ),
    Limit(
        ("moe_latent_size", "hidden_size"),
        f"FP8 experts whose input is no multiple of {BLOCK} wide",
        lambda c: is_blockwise(c) and _input_size(c) % BLOCK,
        {"fp8": None},
    ),
    Limit(
        ("moe_ffn_hidden_size",),
        f"FP8 experts whose intermediate size on one rank is no multiple of {BLOCK}",
        lambda c: (
            is_blockwise(c)
            and (c.moe_ffn_hidden_size or 0) % (BLOCK * (c.expert_tensor_parallel_size or 1))
        ),
        {"fp8": None},
    ),
)
