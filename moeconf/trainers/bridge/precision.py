"""Megatron Bridge's named recipes of mixed precision."""

from typing import Any

from moeconf.config.suggestions import suggest
from moeconf.readers.reading import Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import PRECISION, Place, precision_fields
from moeconf.trainers.bridge.rules import UNKNOWN_RECIPE

QUANTIZATION = frozenset({"fp8", "fp8_recipe", "fp8_param", "fp4", "fp4_param"})


def _fp8(kind: str, recipe: str, **more: Any) -> dict[str, Any]:
    return {"fp8": kind, "fp8_recipe": recipe, "fp8_param": True, **more}


def _ends_in_bf16(first: int, last: int) -> dict[str, Any]:
    counts = {"num_layers_at_start_in_bf16": first, "num_layers_at_end_in_bf16": last}
    return {"first_last_layers_bf16": True, **counts}


_UNQUANTIZED = {"fp8": None, "fp4": None, "fp8_param": False, "fp4_param": False}
_CURRENT = _fp8("hybrid", "tensorwise")
_NVFP4 = {"fp4": "e2m1", "fp4_param": True}
_IN_EITHER_DTYPE = {
    "": {},
    "_with_fp8_delayed_scaling": _fp8(
        "hybrid", "delayed", fp8_amax_history_len=1024, fp8_amax_compute_algo="max"
    ),
    "_with_fp8_current_scaling": _CURRENT | _ends_in_bf16(1, 1),
    "_with_fp8_subchannel_scaling": _fp8("hybrid", "blockwise", fp8_param=False),
    "_with_mxfp8": _fp8("e4m3", "mxfp8"),
}
RECIPES: dict[str, dict[str, Any]] = {
    **{
        f"{dtype}{name}_mixed": fields
        for dtype in ("bf16", "fp16")
        for name, fields in _IN_EITHER_DTYPE.items()
    },
    "bf16_with_nvfp4_mixed": _NVFP4,
    "nemotron_3_super_bf16_with_nvfp4_mixed": _NVFP4 | _ends_in_bf16(0, 14),
    "nemotron_h_bf16_with_fp8_current_scaling_mixed": _CURRENT | _ends_in_bf16(2, 2),
    "nanov2_bf16_with_fp8_current_scaling_mixed": _fp8("hybrid", "blockwise") | _ends_in_bf16(2, 2),
}


def apply_recipe(reading: Reading, name: Any, place: Place | None) -> None:
    """Set the precision that a recipe stands for."""
    known = str(name)[:100].replace("-", "_")
    if known not in RECIPES:
        message = f"{as_override('mixed_precision', name)} is none of Bridge's recipes"
        hint = (meant := suggest(known, RECIPES)) and f"Did you mean {meant}?"
        reading.report(UNKNOWN_RECIPE, message, place and place.location, ["mixed_precision"], hint)
        reading.leave_open(PRECISION | QUANTIZATION)
        return
    dtype = precision_fields("float16" if known.startswith("fp16") else "bfloat16")
    for field, value in (dtype | _UNQUANTIZED | RECIPES[known]).items():
        reading.set(field, value, place)
