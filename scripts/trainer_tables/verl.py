"""verl's table: its configs as Hydra composes them for Megatron, and its config dataclasses.

moeconf/trainers/verl/table.py describes the sections.
"""

import ast
import contextlib
import dataclasses
import importlib.util
import inspect
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moeconf.trainers.common.tables import Sections
from scripts.real_hydra import with_hydra
from scripts.trainer_tables.declarations import rows_of
from scripts.trainer_tables.stand_ins import importing_from

_ABSENT = [
    "torch",
    "tensordict",
    "ray",
    "transformers",
    "numpy",
    "pandas",
    "codetiming",
    "orjson",
    "psutil",
    "nvtx",
    "megatron",
    "verl.protocol",
    "verl.models",
    "verl.plugin",
    "verl.experimental",
    "verl.trainer.distillation",
    "verl.utils.device",
    "verl.utils.fs",
    "verl.utils.model",
    "verl.utils.profiler.performance",
]
_REQUIRED = {"rollout_n": 1, "use_dynamic_bsz": True, "lr": 1e-6}
"""With these, the classes that have required fields can be built."""
_NO_CHOICE = "none of the choices"


def extract(path: Path) -> Sections:
    return with_hydra(_ask_verl, path)


def started_with(path: Path, commands: list[list[str]]) -> list[list[dict[str, Any]] | None]:
    """For each list of overrides, the engines of the actor and the reference model, as verl's
    classes hold them. None where Hydra or a class refuses the overrides."""
    answers: list[list[dict[str, Any]] | None] = with_hydra(_start, path, commands)
    return answers


def _start(path: Path, commands: list[list[str]]) -> list[list[dict[str, Any]] | None]:
    from hydra import compose, initialize_config_dir
    from hydra.errors import HydraException
    from hydra.utils import instantiate

    answers: list[list[dict[str, Any]] | None] = []
    folder = str(path / "verl/trainer/config")
    with _importing_verl(path), initialize_config_dir(folder, version_base=None):
        for overrides in commands:
            try:
                config = compose("ppo_trainer", overrides).actor_rollout_ref
                instantiate(config.rollout, _convert_="partial")
                # This class opens the model, so only its keys can be tried.
                model = importlib.import_module("verl.workers.config").HFModelConfig
                inspect.signature(model).bind(**dict.fromkeys(config.model.keys() - {"_target_"}))
                actor = instantiate(config.actor, _convert_="partial").engine
                reference = instantiate(config.ref.megatron, _convert_="partial")
            except (HydraException, TypeError):
                answers.append(None)
            else:
                answers.append([dataclasses.asdict(actor), dataclasses.asdict(reference)])
    return answers


def _ask_verl(path: Path) -> Sections:
    with _importing_verl(path):
        configs = _configs(path)
        return configs | {"classes": _classes(configs)}


@contextlib.contextmanager
def _importing_verl(path: Path) -> Iterator[None]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Some configs name their search path from the top of the checkout.
    with importing_from(path, _ABSENT), contextlib.chdir(path):
        # The top package's own code sets up devices and patches libraries, so it is not run.
        sys.modules["verl"] = importlib.util.module_from_spec(importlib.util.find_spec("verl"))
        yield


def _configs(path: Path) -> Sections:
    folder = path / "verl/trainer/config"
    if (folder / "model_engine/megatron.yaml").exists():
        ppo = _composed(folder / "ppo_trainer.yaml", "model_engine=megatron")
    else:
        ppo = _composed(folder / "ppo_megatron_trainer.yaml")
    configs = {"ppo": ppo}
    if (sft := folder / "sft_trainer_engine.yaml").exists():
        configs["sft"] = _composed(sft, "engine=megatron", "optim=megatron")
    for variant in sorted(path.glob("verl/**/config/[a-z]*_megatron_trainer.yaml")):
        rows = _composed(variant)
        if own := {key: row for key, row in rows.items() if repr(ppo.get(key, ...)) != repr(row)}:
            configs[variant.stem] = own
    return configs


def _composed(config: Path, *overrides: str) -> dict[str, Any]:
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    with initialize_config_dir(str(config.parent), version_base=None):
        tree = OmegaConf.to_container(compose(config.stem, list(overrides)))
    return dict(_leaves(tree))


def _leaves(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _classes(configs: Sections) -> dict[str, Any]:
    """The fields of each class that a section names as its `_target_`."""
    targets = {
        target
        for rows in configs.values()
        for key, target in rows.items()
        if key.endswith("._target_")
    }
    rows = {}
    for target in sorted(targets):
        module, _, name = target.rpartition(".")
        cls = None
        if importlib.util.find_spec(module):
            cls = getattr(importlib.import_module(module), name, None)
        if not dataclasses.is_dataclass(cls):
            print(f"{target} is named as a _target_, but verl has no such class", file=sys.stderr)
            continue
        for declared in dataclasses.fields(cls):
            if dataclasses.is_dataclass(declared.default_factory):
                declared.default_factory = object  # no plain default, and some fail to build
        for field, row in rows_of(cls).items():
            if "str" in row["types"] and (choices := _accepted_words(cls, field)):
                row["choices"] = choices
            rows[f"{name}.{field}"] = row
    return rows


def _accepted_words(cls: type, field: str) -> list[str]:
    """verl checks its choices in code, so try each word that the class's modules hold."""
    if not _builds(cls, {}) or _builds(cls, {field: _NO_CHOICE}):
        return []
    modules = {base.__module__ for base in cls.__mro__ if base.__module__.startswith("verl.")}
    words = {
        node.value
        for module in modules
        for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module])))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    return sorted(word for word in words if _builds(cls, {field: word}))


def _builds(cls: Any, values: dict[str, Any]) -> bool:
    names = {field.name for field in dataclasses.fields(cls)}
    required = {name: value for name, value in _REQUIRED.items() if name in names}
    try:
        cls(**required | values)
    except Exception:  # verl refuses in many ways, and some classes need the absent packages
        return False
    return True
