"""verl's keys, choices and defaults, as scripts/trainer_tables/verl.py generates them.

The sections `ppo` and `sft` hold the default of each dotted key, with Megatron as the engine and
interpolations as written. A section named after another config holds where that differs from `ppo`.
`classes` has a row for each `Class.field` of the dataclasses that the configs name as `_target_`.
Its `choices` are the words that the class accepts while its other fields have their defaults.
"""

import copy
import functools
from typing import Any

from moeconf.trainers.common.tables import load_releases, load_table
from moeconf.trainers.common.versions import Distribution

VERL = Distribution("verl", "moeconf.trainers.verl", "verl/version/version")
_ENGINE_CLASS = "McoreEngineConfig"
_ENGINE_SECTION = "actor_rollout_ref.actor.megatron."


def _section(name: str, release: str | None = None) -> dict[str, Any]:
    if release is None:
        return load_table(VERL.package).sections[name]
    return load_releases(VERL.package)[release].get(name, {})


@functools.cache
def default_config(name: str, release: str | None = None) -> dict[str, Any]:
    """The nested defaults of `ppo` or `sft`. All callers share them, so none may change them.

    Keys that came after `release` keep their later defaults, since the reader asks for them.
    """
    config: dict[str, Any] = {}
    for key, value in (_section(name) | _section(name, release)).items():
        if key.endswith("model.path"):
            continue  # an example, which says nothing about the model of a job
        *parents, last = key.split(".")
        section = config
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        if not isinstance(section.get(last), dict):
            section[last] = copy.copy(value)
    return config


@functools.cache
def engine_keys(release: str | None = None) -> frozenset[str]:
    """All that the section of Megatron's engine may hold."""
    rows = (key.partition(".") for key in _section("classes", release))
    fields = [field for owner, _, field in rows if owner == _ENGINE_CLASS]
    in_the_config = [
        key.removeprefix(_ENGINE_SECTION).partition(".")[0]
        for key in _section("ppo", release)
        if key.startswith(_ENGINE_SECTION)
    ]
    return frozenset([*fields, *in_the_config, "_target_"])


def engine_choices(key: str) -> tuple[str, ...]:
    return tuple(_section("classes")[f"{_ENGINE_CLASS}.{key}"]["choices"])
