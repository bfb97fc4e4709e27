"""Flags that give a whole architecture are what runs, so a model is only compared with them."""

from collections.abc import Mapping
from typing import Any

from moeconf.config.catalog import ARCHITECTURE, Field
from moeconf.config.plain import show
from moeconf.flags.arguments import Arguments
from moeconf.readers.changes import Change, RemoveFlag, RemoveKey, SetOption
from moeconf.readers.reading import Reading
from moeconf.readers.spelling import as_override, spelt
from moeconf.readers.values import CHOICES_OF_TRAINING, Place
from moeconf.rules.command_line.parser import DIFFERS_FROM_MODEL

_SIZES = frozenset({"num_layers", "hidden_size", "num_attention_heads"})


def states_a_model(arguments: Arguments, unsettled: Mapping[str, Any]) -> bool:
    written = {dest for dest, place in arguments.written.items() if place.location}
    return written >= _SIZES and not unsettled.keys() & _SIZES


def compare(reading: Reading, model: Reading, fields: Mapping[str, Field]) -> None:
    unknown = (reading.open.keys() | reading.spoiled) - reading.values.keys()
    ours = {name: field.default for name, field in fields.items()} | reading.values
    compared = (ARCHITECTURE & fields.keys()) - CHOICES_OF_TRAINING - unknown
    for name, value in model.values.items():
        if name not in compared or _agree(name, ours, model.values):
            continue
        place = reading.places.get(name)
        message = f"the flags give {as_override(name, ours[name])}, and the model has {show(value)}"
        hint = _hint(reading.changes({name: value}))
        location = (place and place.location) or reading.places.get(
            "num_layers", Place(None)
        ).location
        reading.report(DIFFERS_FROM_MODEL, message, location, [name], hint)
    if ours["vocab_size"] is None and "vocab_size" in model.values:  # the tokenizer would give it
        reading.set("vocab_size", model.values["vocab_size"], model.places.get("vocab_size"))
    reading.findings += model.findings


def _hint(changes: list[Change]) -> str | None:
    if not changes or any(isinstance(change, SetOption) for change in changes):
        return None
    steps = [
        spelt(change) if isinstance(change, RemoveFlag | RemoveKey) else f"use {spelt(change)}"
        for change in changes
    ]
    sentence = f"{' and '.join(steps)}, unless the difference is meant."
    return sentence[0].upper() + sentence[1:]


def _agree(name: str, ours: Mapping[str, Any], model: Mapping[str, Any]) -> bool:
    """Whether the two build the same thing, even if they say it differently."""
    mine, theirs = ours[name], model[name]
    latent = bool(model.get("multi_latent_attention"))
    match name:
        case "vocab_size":
            return mine is None or (isinstance(mine, int) and mine >= theirs)
        case "ffn_hidden_size" if model.get("num_moe_experts") and model.get("moe_layer_freq") == 1:
            return True
        case "moe_ffn_hidden_size" if mine is None:
            mine = ours["ffn_hidden_size"]
        case "moe_router_pre_softmax" if model.get("moe_router_score_function") == "sigmoid":
            return True
        case "moe_router_topk_scaling_factor":
            mine, theirs = mine or 1, theirs or 1
        case "num_query_groups" | "kv_channels" if latent:
            return True
        case "rope_type" if not latent:
            return True
        case _ if name.endswith("_freq"):
            mine, theirs = (_pattern(name, side, model["num_layers"]) for side in (mine, theirs))
    return bool(mine == theirs)


def _pattern(name: str, value: Any, layers: int) -> Any:
    """A period as the list that it stands for."""
    if not isinstance(value, int) or value < 1:
        return value
    if name == "moe_layer_freq":
        return [int(layer % value == 0) for layer in range(layers)]
    return [int(((layer + 1) % value == 0) == (name == "no_rope_freq")) for layer in range(layers)]
