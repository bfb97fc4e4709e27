"""Ask NeMo-RL: its example programs, their config types, its loader and its model set-up.

| Section | Rows |
|---|---|
| `programs` | Each program's usual config, its resolvers, and the type of each top-level key |
| A type's name | Its dotted keys, with `*` for any entry. A `closed` one refuses other keys. |
| A config's path | Its dotted keys, with their values as written. A long text is cut. |
| `setup` | The keys of `megatron_cfg` that the model set-up looks up, with their base values |

Where a section has an enabled and a disabled type, `required` is for the enabled one.
"""

import copy
import importlib
import inspect
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from moeconf.config.plain import shorten
from moeconf.trainers.common.tables import Sections
from scripts import real_nemo_rl
from scripts.real_hydra import with_hydra
from scripts.trainer_tables.declarations import (
    Row,
    alternatives,
    annotations_of,
    entry_classes,
    has_rows,
    rows_of,
)

_BASE_CONFIG = "examples/configs/grpo_math_1B.yaml"
_SWITCHED_ON = {
    "activation_checkpointing": True,
    "recompute_granularity": "selective",
    "cuda_graph_impl": "local",
    "fine_grained_activation_offloading": True,
    "offload_modules": ["core_attn"],
    "moe_flex_dispatcher_backend": "hybridep",
}
"""The set-up looks up further keys only once these are given."""
_GENERATION_TYPES = {
    "vllm": "VllmConfig",
    "sglang": "SGLangConfig",
    "trtllm": "TrtllmConfig",
    "megatron": "MCoreGenerationConfig",
    "dynamo": "DynamoConfig",
}
"""A back end's keys are in none of the programs' types: the back end casts `generation`."""


def extract(path: Path) -> Sections:
    sections: Sections = with_hydra(_ask, path)
    return sections


def _ask(checkout: Path) -> Sections:
    programs: dict[str, Row] = {}
    types, configs = {}, {}
    with real_nemo_rl.imported_from(checkout):
        for path in sorted(checkout.glob("examples/**/run_*.py")):
            names = _namespace_of(path)
            if "policy" not in getattr(names.get("MasterConfig"), "model_fields", ()):
                continue
            config, resolvers = _start(names)
            usual = config.relative_to(checkout).as_posix()
            programs[path.relative_to(checkout).as_posix()] = {
                "config": usual,
                "resolvers": resolvers,
                "keys": rows_of(names["MasterConfig"]),
            }
            for annotation in annotations_of(names["MasterConfig"]).values():
                for cls in filter(has_rows, alternatives(annotation) + entry_classes(annotation)):
                    types[cls.__name__] = _keys_of([cls])
            if config.is_file() and _is_a_base(config):
                configs[usual] = dict(_leaves(real_nemo_rl.as_written(real_nemo_rl.load(config))))
        base = real_nemo_rl.resolved(real_nemo_rl.load(checkout / _BASE_CONFIG), [])
        setup = _setup_keys(base["policy"])
    return {"programs": programs, "setup": setup, **dict(sorted(types.items())), **configs}


def _namespace_of(program: Path) -> dict[str, Any]:
    """The globals of a program's `main`, which it may import from another program."""
    with mock.patch.object(sys, "path", [str(program.parent), *sys.path]):
        names = runpy.run_path(str(program))
    for value in names.values():
        if inspect.isfunction(value) and value.__name__ == "main":
            return value.__globals__
    return {}


class _Loading(Exception):
    """Stops a program as it goes to load its config."""


def _start(names: dict[str, Any]) -> tuple[Path, list[str]]:
    """The config that a program loads without arguments, and the resolvers that it has by then."""
    from omegaconf import OmegaConf
    from omegaconf.basecontainer import BaseContainer

    def load_config(path: str) -> None:
        raise _Loading(path)

    OmegaConf.clear_resolvers()
    built_in = set(BaseContainer._resolvers)
    with (
        mock.patch.dict(names, load_config=load_config),
        mock.patch.object(sys, "argv", ["program"]),
    ):
        try:
            names["main"]()
        except _Loading as loading:
            return Path(loading.args[0]).resolve(), sorted(
                BaseContainer._resolvers.keys() - built_in
            )
    raise SystemExit(f"{names['__file__']} loaded no config")


def _is_a_base(config: Path) -> bool:
    from omegaconf import OmegaConf

    return "defaults" not in OmegaConf.load(config)


def _keys_of(classes: list[type]) -> dict[str, Row]:
    """The dotted keys of a section that may be any of the `classes`."""
    keys: dict[str, Row] = {}
    for cls in classes:
        annotations = annotations_of(cls)
        for name, row in rows_of(cls).items():
            inner = list(filter(has_rows, alternatives(annotations[name])))
            if inner and all(map(_is_closed, inner)):
                row["closed"] = True
            below = _generation_keys(inner) if name == "generation" else _keys_of(inner)
            _add(keys, name, row)
            for key, inner_row in below.items():
                _add(keys, f"{name}.{key}", inner_row)
            for key, inner_row in _keys_of(entry_classes(annotations[name])).items():
                _add(keys, f"{name}.*.{key}", inner_row)
    return keys


def _generation_keys(declared: list[type]) -> dict[str, Row]:
    keys = _keys_of(declared)
    for back_end, name in _GENERATION_TYPES.items():
        module = importlib.import_module(f"nemo_rl.models.generation.{back_end}.config")
        for key, row in _keys_of([getattr(module, name)]).items():
            keys.setdefault(key, row | {"back_end": back_end})
    return keys


def _is_closed(cls: type) -> bool:
    return getattr(cls, "model_config", {}).get("extra") == "forbid"


def _add(keys: dict[str, Row], key: str, row: Row) -> None:
    known = keys.setdefault(key, row)
    for part in known.keys() & row.keys() & {"types", "choices"}:
        known[part] = list(dict.fromkeys(known[part] + row[part]))


def _leaves(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        elif isinstance(value, str) and not value.startswith("${"):
            yield f"{prefix}{name}", shorten(value, 60)
        else:
            yield f"{prefix}{name}", value


class _Watched(dict[str, Any]):
    """A mapping that notes the keys that are looked up in it."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.asked: set[Any] = set()

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


def _setup_keys(policy: dict[str, Any]) -> dict[str, Row]:
    base = policy["megatron_cfg"]
    asked = set()
    for values in (base, base | _SWITCHED_ON):
        watched = _Watched(values)
        real_nemo_rl.set_up(policy | {"megatron_cfg": watched})
        asked |= watched.asked
    rows: dict[str, Row] = {key: {} for key in sorted(asked)}
    for key in sorted(asked & base.keys()):
        if not isinstance(base[key], dict):
            rows[key]["base"] = base[key]
        lacking = copy.deepcopy(policy)
        del lacking["megatron_cfg"][key]
        try:
            real_nemo_rl.set_up(lacking)
        except KeyError:
            rows[key]["required"] = True
    return rows
