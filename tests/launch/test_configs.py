"""The models in configs/."""

import re
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from moeconf import Environment, MoEConfig, validate
from moeconf.model.summary import summarize

CONFIGS = Path(__file__).parents[2] / "configs"
each_config = pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda p: p.stem)


def sizes(layers, hidden, dense, heads, kv_heads, vocabulary):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": dense,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
    }


QWEN3 = {"head_dim": 128, "num_experts": 128}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
PUBLISHED = {
    "mixtral-8x7b": ("mixtral", sizes(32, 4096, 14336, 32, 8, 32000) | {"num_local_experts": 8}),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        sizes(48, 2048, 6144, 32, 4, 151936) | QWEN3 | {"moe_intermediate_size": 768},
    ),
    "qwen3-235b-a22b": (
        "qwen3_moe",
        sizes(94, 4096, 12288, 64, 4, 151936) | QWEN3 | {"moe_intermediate_size": 1536},
    ),
    "deepseek-v2-lite": (
        "deepseek_v2",
        sizes(27, 2048, 10944, 16, 16, 102400)
        | LATENT
        | {"q_lora_rank": None, "first_k_dense_replace": 1, "moe_intermediate_size": 1408}
        | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        sizes(61, 7168, 18432, 128, 128, 129280)
        | LATENT
        | {"q_lora_rank": 1536, "first_k_dense_replace": 3, "moe_intermediate_size": 2048}
        | {"n_routed_experts": 256, "n_shared_experts": 1},
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        sizes(24, 2880, 2880, 64, 8, 201088) | {"head_dim": 64, "num_local_experts": 32},
    ),
}
TERM_OF_NAME = {
    "embed_tokens": "embedding",
    "lm_head": "output layer",
    "norm": "norms",
    "sinks": "attention sinks",
    "self_attn": "attention",
    "linear_attn": "linear attention",
    "shared_expert": "shared experts",
    ".experts.": "routed experts",
    "mlp.gate.": "router",
    "router": "router",
    "mlp": "dense MLP",
}


def transformers_terms(family, settings):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    terms = {}
    for name, parameter in model.named_parameters():
        term = next(term for part, term in TERM_OF_NAME.items() if part in name)
        terms[term] = terms.get(term, 0) + parameter.numel()
    return terms


def parameters(name, **overrides):
    report = validate(CONFIGS / f"{name}.yaml", overrides=overrides)
    assert report.ok, report.errors
    return summarize(report.values, Environment())["parameters"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameters_equal_those_of_transformers_term_by_term(name):
    ours, theirs = parameters(name), transformers_terms(*PUBLISHED[name])
    assert ours["terms"] == theirs
    assert ours["total"] == sum(theirs.values())
    assert ("mtp" in ours) == (name == "deepseek-v3")


def test_the_mtp_layer_that_transformers_leaves_out():
    family, settings = PUBLISHED["deepseek-v3"]
    four, five = (
        sum(transformers_terms(family, settings | {"num_hidden_layers": layers}).values())
        for layers in (4, 5)
    )
    projection, norms = 2 * 7168 * 7168, 3 * 7168
    assert parameters("deepseek-v3")["mtp"]["total"] == five - four + projection + norms


def test_tied_embeddings_count_once():
    family, settings = PUBLISHED["mixtral-8x7b"]
    tied = parameters("mixtral-8x7b", share_embeddings_and_output_weights=True)
    assert tied["terms"] == transformers_terms(family, settings | {"tie_word_embeddings": True})


def test_linear_attention_equals_that_of_transformers():
    _, settings = PUBLISHED["qwen3-30b-a3b"]
    ours = parameters(
        "qwen3-30b-a3b",
        experimental_attention_variant="gdn",
        linear_attention_freq=4,
        attention_output_gate=True,
        moe_shared_expert_intermediate_size=512,
        moe_shared_expert_gate=True,
    )
    settings = settings | {"shared_expert_intermediate_size": 512}
    assert ours["terms"] == transformers_terms("qwen3_next", settings)


@each_config
def test_starts_without_a_word_on_the_gpus_that_it_names(path):
    text = path.read_text(encoding="utf-8")
    gpus = int(re.search(r"Starts on (\d+) GPU", text)[1])
    report = validate(path, env=Environment(gpus=gpus, device="h100"))
    assert report.diagnostics == []
    assert summarize(report.values, Environment())["gpus"] == gpus
    assert MoEConfig(**yaml.safe_load(text)) == report.config


@pytest.mark.parametrize("name", PUBLISHED)
def test_comment_states_the_counted_parameters(name):
    text = (CONFIGS / f"{name}.yaml").read_text(encoding="utf-8")
    stated = re.search(r"([\d.]+)B parameters, ([\d.]+)B active", text).groups()
    counted = parameters(name)
    for figure, count in zip(stated, (counted["total"], counted["active"]), strict=True):
        assert float(figure) == round(count / 1e9, len(figure.partition(".")[2]))
