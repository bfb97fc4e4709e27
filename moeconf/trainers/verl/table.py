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
Section = dict[str, Any]
_ENGINE_CLASS = "McoreEngineConfig"
_ENGINE_SECTION = "actor_rollout_ref.actor.megatron."


def _section(name: str, release: str | None = None) -> dict[str, Any]:
    if release is None:
        return load_table(VERL.package).sections[name]
    return load_releases(VERL.package)[release].get(name, {})


def _rows(name: str, release: str | None = None) -> dict[str, Any]:
    base = {} if name in ("ppo", "sft") else _section("ppo", release)
    return base | _section(name, release)


def config_among(built_in: list[str]) -> str:
    """The section of the table that has the keys of PPO's config or of one that extends it."""
    for name in built_in:
        with_megatron = name.replace("ppo_trainer", "ppo_megatron_trainer")
        if with_megatron in load_table(VERL.package).sections:
            return with_megatron
    return "ppo"


@functools.cache
def default_config(name: str, release: str | None = None) -> dict[str, Any]:
    """The nested defaults of a config. All callers share them, so none may change them.

    Keys that came after `release` keep their later defaults, since the reader asks for them.
    """
    rows = _rows(name) | _rows(name, release)
    # A model's path is an example, which says nothing about the model of a job.
    return _nested({key: row for key, row in rows.items() if not key.endswith("model.path")})


@functools.cache
def key_tree(name: str, release: str | None = None, with_classes: bool = False) -> Section:
    """The keys that a release has, nested, with their defaults. Empty if it lacks the config.

    `with_classes` adds the fields that only a section's dataclass has.
    """
    rows = _rows(name, release)
    if with_classes:
        fields: dict[str, list[str]] = {}
        for row in _section("classes", release):
            owner, _, field = row.partition(".")
            fields.setdefault(owner, []).append(field)
        for key in [key for key in rows if key.endswith("._target_")]:
            for field in fields.get(rows[key].rpartition(".")[2], ()):
                rows.setdefault(key.removesuffix("_target_") + field, None)
    return _nested(rows)


def has_key(name: str, release: str | None, key: str) -> bool:
    """Whether a config has a value of this very name. It is quicker to ask than `key_tree`."""
    return key in _section(name, release)


def followed_commit() -> str:
    return load_table(VERL.package).version


def recorded_releases() -> list[str]:
    """The newest first."""
    return list(load_releases(VERL.package))


def _nested(rows: dict[str, Any]) -> Section:
    sections: dict[str, Section] = {"": {}}

    def section_at(key: str) -> Section:
        if key not in sections:
            parent, _, name = key.rpartition(".")
            sections[key] = section_at(parent)[name] = {}
        return sections[key]

    for key, value in rows.items():
        if key not in sections:  # or else another release has keys below it
            parent, _, name = key.rpartition(".")
            section_at(parent)[name] = copy.copy(value) if type(value) in (dict, list) else value
    return sections[""]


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
