"""A small config.json of each family, with the sizes and nothing else."""

import json

import pytest

from moeconf.readers.huggingface import experts
from moeconf.readers.huggingface.families import FAMILIES

SIZES = {
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "intermediate_size": 96,
    "num_attention_heads": 32,
    "vocab_size": 160000,
}
EXPERT_SIZES = {"moe_intermediate_size": 32, "num_experts_per_tok": 8, "num_experts": 32}
OWN_SIZES = {
    "deepseek_v4": {"intermediate_size": 32},
    "dots1": {"n_shared_experts": 2, "norm_topk_prob": True, "first_k_dense_replace": 1},
    "llama4": {"num_experts_per_tok": 1, "head_dim": 64},
    "nemotron_h": {"hybrid_override_pattern": "MEM*EM-E"},
}
ONLY_TEXT = ("qwen3_5", "llama4", "glm4v", "qwen3_omni", "qwen2_5_omni")
IN_TRANSFORMERS = [
    name for name in FAMILIES if not name.startswith("kimi") and name not in ("mimo", "step3p7")
]


def sizes_alone(name):
    family = FAMILIES[name]
    sizes = SIZES | (EXPERT_SIZES if experts.sizes in family.parts else {})
    sizes |= OWN_SIZES.get(name, {})
    text = name in IN_TRANSFORMERS and (name.startswith(ONLY_TEXT) or "_vl" in name)
    spelt = {family.spellings.get(key, key).split()[0]: size for key, size in sizes.items()}
    return {"model_type": name + "_text" * text, **spelt}


def transformers_config(values):
    transformers = pytest.importorskip("transformers")
    values = json.loads(json.dumps(values))
    return transformers.AutoConfig.for_model(values.pop("model_type"), **values)
