"""verl's keys, choices and defaults, as scripts/trainer_tables/verl.py generates them.

The sections `ppo` and `sft` hold the default of each dotted key, with Megatron as the engine and
interpolations as written. A section named after another config holds where that differs from `ppo`.
`classes` has a row for each `Class.field` of the dataclasses that the configs name as `_target_`.
Its `choices` are the words that the class accepts while its other fields have their defaults.
"""

import functools
from typing import Any

from moeconf.trainers.common.tables import load_table

_ENGINE_CLASS = "McoreEngineConfig"


def _section(name: str) -> dict[str, Any]:
    return load_table("moeconf.trainers.verl").sections[name]


@functools.cache
def default_config(name: str) -> dict[str, Any]:
    """The nested defaults of `ppo` or `sft`. All callers share them, so none may change them."""
    config: dict[str, Any] = {}
    for key, value in _section(name).items():
        if key.endswith("model.path"):
            continue  # an example, which says nothing about the model of a job
        *parents, last = key.split(".")
        section = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return config


@functools.cache
def engine_keys() -> frozenset[str]:
    """All that the section of Megatron's engine may hold."""
    rows = (key.partition(".") for key in _section("classes"))
    fields = [field for owner, _, field in rows if owner == _ENGINE_CLASS]
    return frozenset([*fields, "_target_"])


def engine_choices(key: str) -> tuple[str, ...]:
    return tuple(_section("classes")[f"{_ENGINE_CLASS}.{key}"]["choices"])
