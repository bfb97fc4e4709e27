"""Ask Megatron Bridge. Its config classes derive from those of the installed megatron-core.

| Section | Rows |
|---|---|
| `container` | The sections of `ConfigContainer` |
| `keys` | `section.key`, from the first of the section's classes that has it |
| `recipes` | For each mixed-precision recipe, where it departs from the defaults in `keys` |
| `providers` | For each model family, where its provider departs from Megatron's defaults |
| A program's path below `scripts/` | Each spelling of its options, as a `Declared` |
| `path_of_option` | The key that each of run_recipe.py's short cuts sets |
| `training_recipes` | Each recipe's `model` on the hub, and the fields' `values` that it sets |
| `usual_values` | Those that most recipes set |

A recipe's `values` are written as they differ from the recipe that it is `like`, or else from the
usual ones, less those that it `lacks`. It sets the fields in `overlap` through `comm_overlap`.
run_script.py starts from a benchmark that `is_scaled` where it has none for the job's GPU count.
"""

import importlib
import logging
import types
import warnings
from collections.abc import Set
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from moeconf.config.catalog import ARCHITECTURE, JOB_SETTINGS
from moeconf.environment import Environment
from moeconf.readers import huggingface
from moeconf.readers.huggingface.families import FAMILIES
from moeconf.readers.opening import document_of
from moeconf.readers.reading import File
from moeconf.readers.values import FIELDS, LATENT_FIELDS, PRECISION
from moeconf.syntax.loader import Loader
from moeconf.trainers.common.tables import Sections
from scripts.trainer_tables import bridge_launches
from scripts.trainer_tables.declarations import (
    Row,
    alternatives,
    annotations_of,
    has_rows,
    is_plain,
    plain,
    rows_of,
)
from scripts.trainer_tables.stand_ins import importing_from
from tests.readers.families import sizes_alone

ABSENT = {
    "datasets",
    "diffusers",
    "einops",
    "fla",
    "hydra",
    "megatron.bridge.diffusion",
    "megatron.energon",
    "modelopt",
    "nvidia_resiliency_ext",
    "torchvision",
    "transformer_engine",
    "webdataset",
}
_ONLY_FOR_TRAINING = ("nemo_run", "megatron.bridge.training.state", "megatron.bridge.data.loaders")
_CLASS_OF_FAMILY = {
    "glm4v_moe": "Glm4vMoeForConditionalGeneration",
    "kimi_k25": "KimiK25ForConditionalGeneration",
    "mistral": "MistralForCausalLM",
    "qwen3_omni_moe": "Qwen3OmniMoeForConditionalGeneration",
}
"""For the bridges that do not give their model_type as config.json does."""
_RELATIVES = {"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3", "mimo": "qwen2"}
"""For the families whose config class comes with their weights."""
_PUBLISHED_KEYS: dict[str, dict[str, Any]] = {
    "deepseek_v4": {
        "rope_parameters": {"factor": 16, "original_max_position_embeddings": 65536},
    },
    "glm4v_moe": {"head_dim": 128, "use_qk_norm": False, "num_nextn_predict_layers": 0},
    "glm_moe_dsa": {"indexer_rope_interleave": True},
    "hy_v3": {"first_k_dense_replace": 1},
    "mimo_v2_flash": {
        "rope_theta": 10000,
        "swa_rope_theta": 10000,
        "hybrid_layer_pattern": [0] * 8,
        "moe_layer_freq": [1] * 8,
        "sliding_window_size": 128,
        "layernorm_epsilon": 1e-5,
        "swa_num_key_value_heads": 4,
    },
}
"""Keys of the published files that a bridge reads and transformers has no default for."""


def extract(path: Path) -> Sections:
    import_bridge(path)
    from megatron.bridge.training.config import ConfigContainer

    providers = _providers()
    with importing_programs(path):
        launches = bridge_launches.extract(path, providers)
    return {
        "container": rows_of(ConfigContainer),
        "keys": _keys(ConfigContainer),
        "recipes": _recipes(),
        "providers": providers,
        **launches,
    }


def importing_programs(path: Path, absent: Set[str] = ABSENT) -> AbstractContextManager[None]:
    return importing_from(path / "src", [*absent, *_ONLY_FOR_TRAINING])


def import_bridge(path: Path, absent: Set[str] = ABSENT) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    folder = path / "src" if (path / "src").is_dir() else path
    # These two probe for the absent packages, and must not find the stand-ins.
    with importing_from(folder, ()):
        importlib.import_module("megatron.training.config")
        importlib.import_module("transformers.modeling_utils")
        importlib.import_module("transformers.models.auto.processing_auto")
    with importing_from(folder, absent):
        importlib.import_module("megatron.bridge.training.config")


def _keys(container: type) -> dict[str, Row]:
    from megatron.bridge.models.mla_provider import MLAModelProvider
    from megatron.bridge.peft.lora import LoRA

    subclasses = {"model": [MLAModelProvider], "peft": [LoRA]}
    keys: dict[str, Row] = {}
    for section, annotation in annotations_of(container).items():
        for cls in filter(has_rows, alternatives(annotation) + subclasses.get(section, [])):
            for name, row in rows_of(cls).items():
                keys.setdefault(f"{section}.{name}", row)
    return keys


def _recipes() -> dict[str, dict[str, Any]]:
    from megatron.bridge.training import mixed_precision

    defaults = vars(mixed_precision.MixedPrecisionConfig())
    recipes = {}
    for name, build in mixed_precision.MIXED_PRECISION_RECIPES.items():
        if "-" not in name:  # each is registered with hyphens too
            recipe = build()
            recipes[name] = {
                key: plain(getattr(recipe, key))
                for key, default in defaults.items()
                if getattr(recipe, key) != default
            }
    return recipes


def _providers() -> dict[str, dict[str, Any]]:
    from megatron.bridge.models.conversion.model_bridge import get_model_bridge

    by_class, by_type = {}, {}
    for source, build in get_model_bridge._exact_types.items():
        bridge = by_class[getattr(source, "__name__", source)] = build(source)
        by_type.setdefault(bridge.MODEL_TYPE, bridge)
    providers = {}
    for family in sorted(FAMILIES):
        bridge = by_class.get(_CLASS_OF_FAMILY.get(family)) or by_type.get(family)
        if bridge is not None:
            model = types.SimpleNamespace(
                config=_small_config(family), generation_config=None, model_name_or_path=None
            )
            providers[family] = _departures(bridge.provider_bridge(model), _read_by_us(family))
    return providers


def _small_config(family: str) -> Any:
    import transformers

    sizes = sizes_alone(family)
    del sizes["model_type"]
    config = transformers.AutoConfig.for_model(_RELATIVES.get(family, family), **sizes)
    if family == "kimi_k25":
        return types.SimpleNamespace(text_config=config, vision_config=None, torch_dtype="bfloat16")
    vars(config.get_text_config()).update(_PUBLISHED_KEYS.get(family, {}))
    return config


def _read_by_us(family: str) -> Set[str]:
    file = File(document_of(sizes_alone(family)), None, Environment(), {}, Loader(), cache={})
    return huggingface.read(file)[0].values.keys()


def _departures(provider: Any, in_config_json: Set[str]) -> dict[str, Any]:
    """How the provider has the model run. What the model is comes from config.json."""
    of_the_model = ARCHITECTURE | JOB_SETTINGS | PRECISION | LATENT_FIELDS | {"seq_length"}
    departures = {}
    for name in sorted(FIELDS.keys() - of_the_model - in_config_json):
        value = plain(getattr(provider, name, FIELDS[name].default))
        if is_plain(value) and value != plain(FIELDS[name].default):
            departures[name] = value
    return departures
