"""Which of LlamaFactory's two Megatron back ends will run, and what each works out by itself."""

import math
from collections.abc import Mapping
from typing import Any

from moeconf.readers.reading import File, Reading
from moeconf.readers.values import Place
from moeconf.rules.edits import CP, EP, PP, TP
from moeconf.trainers.bridge.precision import apply_recipe
from moeconf.trainers.bridge.tables import provider_of
from moeconf.trainers.common.settings import Settings
from moeconf.trainers.llamafactory.names import BRIDGE_ONLY, BackEnd, default_of

_VARIABLES = {"USE_MCA": BackEnd.MCORE_ADAPTER, "USE_MEGATRON_BRIDGE": BackEnd.BRIDGE}
"""The first that is set wins."""
_DISPATCHER = "moe_token_dispatcher_type"


def back_end_of(file: File, keys: dict[Any, Any]) -> BackEnd | None:
    """None where neither a variable nor a key tells."""
    for variable, back_end in _VARIABLES.items():
        if (file.variable(variable) or "").lower() in ("1", "y", "true"):
            return back_end
    return BackEnd.BRIDGE if keys.keys() & BRIDGE_ONLY else None


def apply_bridge_settings(settings: Settings, recipe: str | None, stage: str) -> None:
    reading = settings.reading
    if recipe:
        apply_recipe(reading, recipe, settings.place(("mixed_precision",), "", recipe))
    else:
        recipe = default_of("mixed_precision")
        if reading.values.get("fp16") is True:
            reading.notes.append(f"fp16 does not reach the model: mixed_precision is {recipe}")
        apply_recipe(reading, recipe, None)
    ranks = reading.values.get(CP)
    if type(ranks) is int and ranks > 1 and stage == "sft":
        reading.set("calculate_per_token_loss", True)


def fill_in(reading: Reading, back_end: BackEnd | None) -> None:
    """Set what mcore_adapter sets by itself. Where it may not be the back end, that is open."""
    filled = _filled_in_by_mcore_adapter(reading.values)
    if back_end is None:
        reading.open |= filled
    elif back_end is BackEnd.BRIDGE:
        filled.pop("sequence_parallel", None)
        reading.open |= dict.fromkeys(filled, ...)
    else:
        reading.open |= dict.fromkeys(filled, ...)
        for field, value in filled.items():
            if field not in reading.spoiled and not reading.values.get(field):
                reading.set(field, value)
    if not reading.values.get("num_moe_experts"):
        return
    if back_end is BackEnd.MCORE_ADAPTER:
        reading.open[_DISPATCHER] = default_of(_DISPATCHER, back_end)
    else:  # the job's fields stand for the model, so this is the usual provider of its kind
        reading.open[_DISPATCHER] = provider_of(reading)[_DISPATCHER]


def _filled_in_by_mcore_adapter(values: dict[Any, Any]) -> dict[str, Any]:
    filled: dict[str, Any] = {}
    recompute = {"recompute_method": "uniform", "recompute_num_layers": 1}
    if values.get("recompute_granularity") == "full" and values.keys().isdisjoint(recompute):
        filled |= recompute
    if values.get(TP) != 1 and values.get(EP) != 1:
        filled["sequence_parallel"] = True
    return filled


def pad_for_mcore_adapter(reading: Reading, stage: str) -> None:
    """Round the sequence length up as its collator does."""
    length = reading.values.get("seq_length")
    if type(length) is int:
        multiple = 8 if stage == "pt" else 64
        reading.values["seq_length"] = length + -length % multiple


def samples_of_a_pass(values: Mapping[str, Any], gpus: int | None, back_end: BackEnd) -> int | None:
    """What one step of accumulation adds to the global batch. None if that is not known."""
    sizes = [values.get(name) for name in ("micro_batch_size", TP, PP, CP, EP)]
    if not (gpus and all(type(size) is int and size > 0 for size in sizes)):
        return None
    ranks = math.prod(values[name] for name in (TP, PP, CP))
    if back_end is BackEnd.BRIDGE:  # it divides by the expert ranks as well
        ranks *= values[EP]
    if gpus % ranks:  # the layout is refused before any batch is formed
        return None
    return int(values["micro_batch_size"] * gpus // ranks)


def set_global_batch(reading: Reading, file: File, steps: int, back_end: BackEnd) -> None:
    samples = samples_of_a_pass(reading.values, file.env.gpus, back_end)
    if samples is None or "global_batch_size" in reading.values:
        return
    key = "gradient_accumulation_steps"
    place = Place(file.document.location(key), f"{key}: {steps}")
    reading.set(
        "global_batch_size", max(samples * steps, reading.values["micro_batch_size"]), place
    )
