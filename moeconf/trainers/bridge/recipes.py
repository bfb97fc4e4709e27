"""Which of Bridge's recipes a command names, and what Bridge said that recipe does."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from moeconf.config.plain import shorten
from moeconf.config.suggestions import suggest
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.bridge import tables
from moeconf.trainers.bridge.options import Given
from moeconf.trainers.bridge.programs import Program
from moeconf.trainers.bridge.rules import NOT_IN_THIS_VERSION
from moeconf.trainers.common.declared import Declared

_TASK = r"_(?:pretrain|sft|peft|finetune|lora|dora)_"
_GPU_COUNT = r"_\d+gpu_"


class Recipe(NamedTuple):
    name: str
    model: str | None = None
    """The hub id of the model that it loads."""
    values: Mapping[str, Any] | None = None
    """The fields that it sets, at the commit of the table. None for a recipe that is not there."""
    overlap: tuple[str, ...] = ()
    """Those that it sets in `comm_overlap`, which overwrites `model`."""
    is_benchmark: bool = False


def of_training(options: Mapping[str, Given], remarks: Remarks) -> Recipe:
    """That of `--recipe`, or of `--model` and `--mode`."""
    parts = [options[dest] for dest in ("recipe", "model", "mode") if dest in options]
    if "recipe" in options:
        parts, name = parts[:1], options["recipe"].text
    elif len(parts) == 2:
        task = "peft" if parts[1].text in ("lora", "dora") else parts[1].text
        name = f"{parts[0].text}_{task}_config"
    else:
        return Recipe("that it names")
    return _look_up(name, parts, remarks)


def of_performance(options: Mapping[str, Given], from_library: bool, remarks: Remarks) -> Recipe:
    dests = ["model_recipe_name", "task"]
    if not from_library:
        dests += ["gpu", "compute_dtype", "config_variant"]
    declared: dict[str, Declared] = tables.options_of(Program.PERFORMANCE.value)
    texts = {dest: str(declared[f"--{dest}"].default or "") for dest in dests}
    texts |= {dest: options[dest].text.lower() for dest in dests if dest in options}
    name = f"{texts['model_recipe_name']}_{texts['task']}"
    if not from_library:
        gpus = options["num_gpus"].text if "num_gpus" in options else "0"
        name += f"_{gpus}gpu_{texts['gpu']}_{texts['compute_dtype'].replace('_', '')}"
        if texts["config_variant"] not in ("", "v1", "v2"):
            name += f"_{texts['config_variant']}"
    name += "_config"
    if not from_library and name not in tables.TRAINING_RECIPES:
        name = _scaled_from(name)
    return _look_up(name, [options[dest] for dest in dests if dest in options], remarks)


def _scaled_from(name: str) -> str:
    """The benchmark that Bridge scales where it has none for this many GPUs."""
    before, *after = re.split(r"_[^_]*gpu_", name, maxsplit=1)
    for other, row in tables.TRAINING_RECIPES.items():
        if row.get("is_scaled") and re.split(_GPU_COUNT, other, maxsplit=1) == [before, *after]:
            return other
    return name


def _look_up(name: str, parts: list[Given], remarks: Remarks) -> Recipe:
    if name in tables.TRAINING_RECIPES:
        row = tables.training_recipe(name)
        overlap, is_benchmark = tuple(row.get("overlap", ())), row.get("is_benchmark", False)
        model = row.get("model") or _model_of_relatives(name)
        return Recipe(name, model, row.get("values"), overlap, is_benchmark)
    name = shorten(name, 200)
    remarks.gaps += [gap for part in parts for gap in part.gaps()]
    if parts and all(part.is_known for part in parts):
        meant = suggest(name, _relatives(name) or tables.TRAINING_RECIPES)
        hint = f"Did you mean {meant}?" if meant else None
        message = f"Bridge has no recipe {name}"
        remarks.report(NOT_IN_THIS_VERSION, message, parts[0].location, [parts[0].name], hint)
    return Recipe(name, _model_of_relatives(name))


def _model_of_relatives(name: str) -> str | None:
    """The one that most of them load. Others load its Base or Instruct variant."""
    models = [tables.TRAINING_RECIPES[other].get("model") for other in _relatives(name)]
    return max(filter(None, models), key=models.count, default=None)


def _relatives(name: str) -> list[str]:
    """The recipes whose names start with the same model."""
    stem = re.split(_TASK, name)[0]
    return [other for other in tables.TRAINING_RECIPES if re.split(_TASK, other)[0] == stem]
