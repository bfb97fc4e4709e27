"""What Megatron Bridge said of itself. scripts/trainer_tables/bridge.py describes the table."""

from collections.abc import Collection
from typing import Any

from moeconf.readers.reading import Reading
from moeconf.trainers.common.tables import load_table

_TABLE = load_table("moeconf.trainers.bridge").sections

SECTIONS: Collection[str] = _TABLE["container"].keys()
KEYS: dict[str, dict[str, Any]] = _TABLE["keys"]
RECIPES: Collection[str] = _TABLE["recipes"].keys()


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
