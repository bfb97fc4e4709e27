"""Megatron Bridge's named recipes of mixed precision."""

from typing import Any

from moeconf.config.plain import shorten
from moeconf.config.suggestions import suggest
from moeconf.readers.reading import Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import PRECISION, Place
from moeconf.trainers.bridge import tables
from moeconf.trainers.bridge.paths import field_at
from moeconf.trainers.bridge.rules import UNKNOWN_RECIPE

QUANTIZATION = frozenset({"fp8", "fp8_recipe", "fp8_param", "fp4", "fp4_param"})


def apply_recipe(reading: Reading, name: Any, place: Place | None) -> None:
    """Set the precision that a recipe stands for. It overwrites even what it is silent on."""
    registered = shorten(str(name)).replace("-", "_")
    if registered not in tables.RECIPES:
        _report_unknown(reading, name, suggest(registered, tables.RECIPES), place)
        return
    by_default = (place or Place(None))._replace(by_default=True)
    for keys, origin in (tables.recipe_defaults(), by_default), (tables.recipe(registered), place):
        for key, value in keys.items():
            if field := field_at(f"mixed_precision.{key}"):
                reading.set(field, value, origin)


def _report_unknown(reading: Reading, name: Any, meant: str | None, place: Place | None) -> None:
    message = f"{as_override('mixed_precision', name)} is none of Bridge's recipes"
    hint = f"Did you mean {meant}?" if meant else None
    location = place.location if place else None
    reading.report(UNKNOWN_RECIPE, message, location, ["mixed_precision"], hint)
    reading.leave_open(PRECISION | QUANTIZATION)
