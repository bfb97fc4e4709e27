"""What Megatron Bridge said of itself. scripts/trainer_tables/bridge.py describes the table."""

import functools
from collections.abc import Collection
from typing import Any

from moeconf.readers.reading import Reading
from moeconf.trainers.common.declared import Declared
from moeconf.trainers.common.tables import load_table

_TABLE = load_table("moeconf.trainers.bridge").sections

SECTIONS: Collection[str] = _TABLE["container"].keys()
KEYS: dict[str, dict[str, Any]] = _TABLE["keys"]
RECIPES: Collection[str] = _TABLE["recipes"].keys()
"""The names of the precision recipes."""
TRAINING_RECIPES: dict[str, dict[str, Any]] = _TABLE["training_recipes"]
PATH_OF_OPTION: dict[str, str] = _TABLE["path_of_option"]


@functools.cache
def options_of(program: str) -> dict[str, Declared]:
    return {name: Declared(**row) for name, row in _TABLE[program].items()}


def training_recipe(name: str) -> dict[str, Any]:
    """Its row, with all of its values."""
    row = TRAINING_RECIPES[name]
    if "values" not in row:
        return row
    base = training_recipe(row["like"])["values"] if "like" in row else _TABLE["usual_values"]
    kept = {field: value for field, value in base.items() if field not in row.get("lacks", ())}
    return row | {"values": kept | row["values"]}


@functools.cache
def set_by_recipes() -> frozenset[str]:
    """The fields to which some recipe gives a value of its own."""
    rows = TRAINING_RECIPES.values()
    return frozenset(_TABLE["usual_values"]).union(*(row.get("values", ()) for row in rows))


def keys_of(section: str) -> list[str]:
    prefix = f"{section}."
    return [key.removeprefix(prefix) for key in KEYS if key.startswith(prefix)]


def recipe_defaults() -> dict[str, Any]:
    """The keys of `mixed_precision`, with the values that they have where a recipe is silent."""
    prefix = "mixed_precision."
    rows = {key.removeprefix(prefix): row for key, row in KEYS.items() if key.startswith(prefix)}
    return {key: row["default"] for key, row in rows.items()}


def recipe(name: str) -> dict[str, Any]:
    """The keys of `mixed_precision` that a recipe sets."""
    return dict(_TABLE["recipes"][name])


def provider_of(model: Reading) -> dict[str, Any]:
    """The fields in which a model's provider departs from Megatron's defaults.

    A family that this version of Bridge lacks is taken to be like its nearest relative.
    """
    providers = _TABLE["providers"]
    if model.family in providers:
        return dict(providers[model.family])
    if model.values.get("multi_latent_attention"):
        return dict(providers["deepseek_v3"])
    return dict(providers["qwen3_moe" if model.values.get("num_moe_experts") else "qwen3"])
