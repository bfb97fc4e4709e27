"""Ask Megatron Bridge's launch programs for their options, and run each of its recipes.

The hub is not asked. A recipe gets a provider that is filled from moeconf's catalogue.
"""

import argparse
import collections
import contextlib
import importlib.util
import json
import re
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from moeconf.config.catalog import ARCHITECTURE
from moeconf.environment import Environment
from moeconf.readers.models import match_by_name
from moeconf.readers.opening import document_of
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS, LATENT_FIELDS, takes
from moeconf.syntax.loader import Loader
from moeconf.trainers.bridge.objects import dump_of
from moeconf.trainers.bridge.programs import Program
from moeconf.trainers.bridge.sections import read_sections
from moeconf.trainers.common.settings import Settings
from moeconf.trainers.common.tables import Sections
from scripts.trainer_tables.parsers import row_of

_OF_A_HUB_MODEL = "hub_model"
_H100 = types.SimpleNamespace(major=9, name="NVIDIA H100")
_WORKED_OUT_AT_START = ("overlap_p2p_comm", "batch_p2p_comm")


def extract(path: Path, providers: dict[str, dict[str, Any]]) -> Sections:
    scripts = path / "scripts"
    run_recipe = load_program(scripts / Program.RECIPE.value)
    parsers = {
        Program.RECIPE: run_recipe._build_parser(),
        Program.SLURM: load_program(scripts / Program.SLURM.value)._build_parser(),
        Program.NEMO_RUN: _parser_in(load_program(scripts / Program.NEMO_RUN.value).parse_args),
        Program.PERFORMANCE: load_program(scripts / Program.PERFORMANCE.value).parse_cli_args(),
    }
    with without_the_hub(providers):
        rows = dict(_recipe_rows())
    usual = _usual_values(rows)
    return {
        **{program.value: _options(parser) for program, parser in parsers.items()},
        "path_of_option": dict(run_recipe.COMMON_OVERRIDE_FIELDS),
        "usual_values": usual,
        "training_recipes": _shortened(rows, usual),
    }


def load_program(path: Path) -> types.ModuleType:
    """Programs of the same name lie in two folders, and each imports its neighbours."""
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    return module


def _parser_in(parse_arguments: Callable[[], Any]) -> argparse.ArgumentParser:
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", lambda self: (self, [])):
        parser: argparse.ArgumentParser = parse_arguments()[0]
    return parser


def _options(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """Other defaults than numbers and choices come from the machine."""
    rows = {}
    for spelling, action in sorted(parser._option_string_actions.items()):
        is_fixed = action.choices or type(action.default) is int
        if action.dest != "help":
            rows[spelling] = row_of(action, spelling, action.default if is_fixed else None)
    return rows


@contextlib.contextmanager
def without_the_hub(providers: dict[str, dict[str, Any]]) -> Iterator[None]:
    """The GPU that recipes ask about is an H100."""
    import torch
    import transformers
    from megatron.bridge import AutoBridge

    def bridge_of(name: str, *_: Any, **__: Any) -> Any:
        def provider(*_: Any, **__: Any) -> Any:
            return _provider(name, providers)

        return types.SimpleNamespace(to_megatron_provider=provider, get_model_config=provider)

    def config_of(name: str, **_: Any) -> Any:
        config = mock.MagicMock(name_or_path=name)
        config.text_config = config
        return config

    with (
        mock.patch.object(AutoBridge, "from_hf_pretrained", bridge_of),
        mock.patch.object(AutoBridge, "from_hf_config", lambda c: bridge_of(c.name_or_path)),
        mock.patch.object(transformers.AutoConfig, "from_pretrained", config_of),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=_H100),
    ):
        yield


def _file(mapping: dict[str, Any]) -> File:
    return File(document_of(mapping), None, Environment(), {}, Loader(), cache={})


def _model(name: str | None) -> Reading | None:
    return match_by_name(name, _file({})) if name else None


def _provider(name: str, providers: dict[str, dict[str, Any]]) -> Any:
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.bridge.models.mla_provider import MLAModelProvider

    model = _model(name)
    values = providers.get(model.family or "", {}) | model.values if model else {}
    provider = (MLAModelProvider if values.get("multi_latent_attention") else GPTModelProvider)()
    vars(provider).update(values, **{_OF_A_HUB_MODEL: name})
    vars(provider)["to_text_provider"] = lambda: provider
    vars(provider)["_as_loaded"] = dict(vars(provider))
    return provider


def _recipe_rows() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each name that run_recipe.py finds a recipe for."""
    runner, metadata = sys.modules["recipe_runner"], sys.modules["recipe_metadata"]
    packages = [runner.library_recipe_package()]
    packages += map(importlib.import_module, runner.library_h100_modules())
    names = {name for package in packages for name in dir(package) if _is_a_recipe(package, name)}
    for name in sorted(names | metadata.benchmark_recipe_names()):
        benchmark = metadata.resolved_benchmark_recipe_metadata(name)
        if not (benchmark or name in names):
            continue
        row = _row(name, runner.load_recipe)
        if benchmark:
            row |= {"is_benchmark": True} | ({"is_scaled": True} if _is_scaled(benchmark) else {})
        yield name, row


def _is_a_recipe(package: types.ModuleType, name: str) -> bool:
    returned = getattr(getattr(package, name), "__annotations__", {}).get("return")
    return "_config" in name and not name.startswith("_") and "ConfigContainer" in str(returned)


def _is_scaled(benchmark: Any) -> bool:
    """Whether run_script.py starts from this recipe for a GPU count that has none of its own."""
    pattern = rf"(.*)_{benchmark.task}_\d+gpu_[^_]+_[^_]+(?:_(.*))?_config"
    parts = re.fullmatch(pattern, benchmark.recipe_name)
    assert parts
    chosen = sys.modules["utils.utils"]._first_matching_perf_recipe_name(
        model_recipe_name=parts[1],
        task=benchmark.task,
        gpu=benchmark.hardware,
        precision=benchmark.precision,
        config_variant=parts[2],
    )
    return bool(chosen == benchmark.recipe_name)


def _row(name: str, load_recipe: Callable[[str], Any]) -> dict[str, Any]:
    from megatron.bridge import AutoBridge

    with mock.patch.object(
        AutoBridge, "from_hf_pretrained", side_effect=AutoBridge.from_hf_pretrained
    ) as loads:
        try:
            config = load_recipe(name)
        except Exception:  # it needs more of its model than the catalogue has
            return {"model": loads.call_args[0][0]} if loads.call_args else {}
    hub_id = getattr(config.model, _OF_A_HUB_MODEL, None) or _model_of_the_tokenizer(config)
    if not isinstance(config.model.num_layers, int):  # a stand-in, as for diffusion
        return {}
    row: dict[str, Any] = {"model": hub_id} if hub_id else {}
    row["values"] = _departures(config, _model(hub_id))
    overlap = vars(config.comm_overlap) if config.comm_overlap else {}
    if keys := sorted(key for key in FIELDS if overlap.get(key) is not None):
        row["overlap"] = keys
    return row


def _model_of_the_tokenizer(config: Any) -> str | None:
    """For a recipe that spells its model out. The sizes must bear the name out."""
    name = config.tokenizer.tokenizer_model
    model = _model(name) if isinstance(name, str) else None
    sizes = ("num_layers", "hidden_size", "num_moe_experts")
    if model and all(model.values.get(size) == getattr(config.model, size, 0) for size in sizes):
        return str(name)
    return None


def fields_of(config: Any) -> dict[str, Any]:
    """The fields of a config as it stands, before Bridge adjusts any."""
    settings = Settings(_file(dump_of(config)))
    read_sections(settings, is_dump=True)
    values = {field: value for field, value in settings.reading.values.items() if field in FIELDS}
    for field in (*_WORKED_OUT_AT_START, *_latent_if_unused(values)):
        values.pop(field, None)
    length = getattr(config.dataset, "seq_length", None)
    return values | ({"seq_length": length} if isinstance(length, int) else {})


def _latent_if_unused(values: dict[str, Any]) -> list[str]:
    return [] if values.get("multi_latent_attention") else list(LATENT_FIELDS)


def _departures(config: Any, model: Reading | None) -> dict[str, Any]:
    """Where the recipe differs from its model, and from Megatron's defaults."""
    loaded = getattr(config.model, "_as_loaded", None)
    departures = {}
    for field, value in fields_of(config).items():
        is_of_the_model = field in ARCHITECTURE or (model and field in model.values)
        is_untouched = loaded and loaded.get(field, ...) is getattr(config.model, field, None)
        if field in ARCHITECTURE and is_untouched:
            continue
        usual = model.values.get(field, FIELDS[field].default) if model else FIELDS[field].default
        is_known = model or not (loaded and is_of_the_model)
        if takes(field, value) and (value != usual or not is_known):
            departures[field] = value
    return departures


def _usual_values(rows: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The values that most recipes share."""
    recipes = [row["values"] for row in rows.values() if "values" in row]
    pairs = (json.dumps(pair) for values in recipes for pair in values.items())
    counts = collections.Counter(pairs)
    return dict(json.loads(pair) for pair in sorted(counts) if 2 * counts[pair] > len(recipes))


def _shortened(rows: dict[str, dict[str, Any]], usual: dict[str, Any]) -> dict[str, Any]:
    """Each recipe's values as they differ from the usual ones, or from an earlier recipe's."""
    short = {}
    earlier: dict[str | None, dict[str, Any]] = {None: usual}
    for name, row in rows.items():
        short[name] = dict(row)
        if "values" in row:
            values = row["values"]
            like = min(earlier, key=lambda other: len(_differing(earlier[other], values)))
            differing = _differing(earlier[like], values)
            short[name]["values"] = {field: values[field] for field in differing if field in values}
            if lacks := [field for field in differing if field not in values]:
                short[name]["lacks"] = lacks
            if like:
                short[name]["like"] = like
            earlier[name] = values
    return short


def _differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return sorted(field for field in one | other if one.get(field, ...) != other.get(field, ...))
