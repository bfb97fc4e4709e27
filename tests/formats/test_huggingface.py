import json

import pytest

from moeconf import validate
from moeconf.config.catalog import ARCHITECTURE, off_values
from moeconf.formats.huggingface.families import FAMILIES
from tests.formats.helpers import QWEN3_MOE, assert_values, check, codes, files, only_error

SIZES = {
    "num_hidden_layers": 8,
    "hidden_size": 768,
    "intermediate_size": 1536,
    "num_attention_heads": 96,
    "moe_intermediate_size": 256,
    "num_experts_per_tok": 4,
}
EXPERTS = {"mixtral": "num_local_experts", "qwen": "num_experts", "deepseek": "n_routed_experts"}
IN_TRANSFORMERS = [name for name in FAMILIES if name != "kimi_k2"]


def sizes_alone(name):
    experts = FAMILIES[name].experts
    text = "_text" if name.startswith("qwen3_5") else ""
    return {"model_type": name + text, **SIZES, **({EXPERTS[experts]: 64} if experts else {})}


def transformers_config(values):
    transformers = pytest.importorskip("transformers")
    values = json.loads(json.dumps(values))
    return transformers.AutoConfig.for_model(values.pop("model_type"), **values)


def resaved(values):
    return json.loads(transformers_config(values).to_json_string(use_diff=False))


@pytest.mark.parametrize(("path", "answer"), files("huggingface"))
def test_whole_files(path, answer):
    report = validate(path)
    assert report.config is not None, report.errors
    assert_values(report, **answer["values"])
    if path.stem in IN_TRANSFORMERS:
        assert validate(resaved(json.loads(path.read_text()))).values == report.values


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
@pytest.mark.parametrize("window", [{}, {"use_sliding_window": True, "max_window_layers": 5}])
def test_absent_keys_mean_what_they_do_to_transformers(name, window):
    values = sizes_alone(name) | window
    if name == "deepseek_v3":
        values["num_key_value_heads"] = 96
    ours, theirs = validate(values), validate(resaved(values))
    assert ours.config is not None, ours.errors
    assert ours.values | {"vocab_size": None} == theirs.values | {"vocab_size": None}


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_family_traits_are_those_of_the_model_that_transformers_builds(name):
    import torch
    from transformers import AutoModelForCausalLM

    values = sizes_alone(name) | {"num_key_value_heads": 96, "mlp_only_layers": [2]}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(transformers_config(values))
    names = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    config = validate(values).config

    def has(part, layer=7):
        return any(key.startswith(f"model.layers.{layer}.") and part in key for key in names)

    pattern = config.moe_layer_freq if isinstance(config.moe_layer_freq, list) else [1] * 8
    with_experts = [bool(config.num_moe_experts and flag) for flag in pattern]
    assert [has(".experts.", layer) for layer in range(8)] == with_experts
    assert config.qk_layernorm == (has("q_norm") or has("kv_a_layernorm"))
    assert config.add_qkv_bias == has("k_proj.bias")
    assert config.add_bias_linear == has("o_proj.bias")
    assert config.moe_shared_expert_gate == has("shared_expert_gate")
    assert config.moe_router_enable_expert_bias == has("e_score_correction_bias")
    assert (config.softmax_type == "learnable") == has("sinks")
    shared = [shape[0] for key, shape in names.items() if "shared" in key and "up_proj" in key]
    assert config.moe_shared_expert_intermediate_size == next(iter(shared), None)
    if not config.multi_latent_attention:
        rows = 96 * config.kv_channels * (1 + config.attention_output_gate)
        assert names["model.layers.7.self_attn.q_proj.weight"] == (rows, 768)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({}, {"moe_router_pre_softmax": False, "moe_layer_freq": 1, "kv_channels": 64}),
        ({"norm_topk_prob": False}, {"moe_router_pre_softmax": True}),
        (
            {"decoder_sparse_step": 3, "mlp_only_layers": [5]},
            {"moe_layer_freq": [0, 0, 1, 0, 0, 0] + [0, 0, 1] * 2},
        ),
        ({"tie_word_embeddings": True}, {"share_embeddings_and_output_weights": True}),
        ({"torch_dtype": "float16"}, {"fp16": True, "bf16": False, "params_dtype": "float16"}),
        ({"use_sliding_window": True, "sliding_window": 128}, {"window_size": [127, 0]}),
        ({"num_experts": 0}, {"num_moe_experts": None, "moe_ffn_hidden_size": None}),
    ],
)
def test_keys_reach_their_fields(tmp_path, edit, expected):
    report = check(tmp_path, QWEN3_MOE | edit, "config.json")
    assert report.ok
    assert_values(report, **expected)


def test_fewer_layers_keep_the_models_pattern():
    report = validate(sizes_alone("deepseek_v3"), overrides={"num_layers": 5})
    assert report.config.moe_layer_freq == [0, 0, 0, 1, 1]


def test_another_family_is_refused_by_name(tmp_path):
    found = only_error(check(tmp_path, QWEN3_MOE | {"model_type": "jamba"}, "config.json"))
    assert (found.code, found.location.line) == ("HFC001", 2)
    assert "jamba" in found.message


@pytest.mark.parametrize("key", [key for key in QWEN3_MOE if key != "model_type"])
@pytest.mark.parametrize("value", ["many", [1], -1])
def test_a_bad_value_is_one_finding_at_its_key(tmp_path, key, value):
    found = only_error(check(tmp_path, QWEN3_MOE | {key: value}, "config.json"))
    assert found.message.startswith(key)
    assert found.location.line == list(QWEN3_MOE).index(key) + 2


def test_a_size_is_never_guessed():
    values = {key: value for key, value in QWEN3_MOE.items() if key != "num_experts"}
    assert "num_experts is missing" in only_error(validate(values)).message


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("glm4_moe", {"norm_topk_prob": False}),
        ("olmoe", {"clip_qkv": 8}),
        ("llama", {"mlp_bias": True}),
    ],
)
def test_what_megatron_cannot_express_draws_a_warning(name, edit):
    assert "HFC003" in codes(validate(sizes_alone(name) | edit).warnings)
    assert "HFC003" not in codes(validate(sizes_alone(name)).warnings)


def test_every_name_of_the_architecture_is_a_field():
    assert validate(sizes_alone("deepseek_v3")).values.keys() >= ARCHITECTURE - {
        *off_values("0.20")
    }
