import json

import pytest

from moeconf import validate
from moeconf.config.catalog import ARCHITECTURE, off_values
from moeconf.readers.huggingface.families import FAMILIES, WRAPPERS
from tests.readers.families import IN_TRANSFORMERS, sizes_alone, transformers_config
from tests.readers.helpers import QWEN3_MOE, assert_values, check, codes, files, only_error


def resaved(values):
    return json.loads(transformers_config(values).to_json_string(use_diff=False))


@pytest.mark.parametrize(("path", "answer"), files("huggingface"))
def test_whole_files(path, answer):
    report = validate(path)
    assert report.config is not None, report.errors
    assert_values(report, **answer["values"])
    if path.stem in IN_TRANSFORMERS:
        again = validate(resaved(json.loads(path.read_text())))
        assert again.values | {"max_position_embeddings": None} == report.values | {
            "max_position_embeddings": None
        }


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
@pytest.mark.parametrize("window", [{}, {"use_sliding_window": True, "max_window_layers": 5}])
def test_absent_keys_mean_what_they_do_to_transformers(name, window):
    values = sizes_alone(name) | window
    if name in ("qwen3_vl_moe", "qwen2_5_omni"):  # their text configs contradict the whole model
        values["tie_word_embeddings"] = False
    ours, theirs = validate(values), validate(resaved(values))
    assert ours.config is not None, ours.errors
    unstated = dict.fromkeys(
        ["max_position_embeddings", "num_query_groups"][: 1 + ours.config.multi_latent_attention]
    )
    assert ours.values | unstated == theirs.values | unstated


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
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8, "high_freq_factor": 1}}),
        ("glm_moe_dsa", {"index_topk_pattern": "FSFSSFFF"}),
        ("nemotron_h", {"conv_kernel": 3}),
        ("deepseek_v4", {"mlp_layer_types": ["moe", "hash_moe"] * 4}),
        ("minimax_m3_vl", {"layer_types": ["minimax_m3_sparse"] * 8}),
    ],
)
def test_what_megatron_cannot_express_draws_a_warning(name, edit):
    assert "HFC003" in codes(validate(sizes_alone(name) | edit).warnings)
    assert "HFC003" not in codes(validate(sizes_alone(name)).warnings)


def test_every_name_of_the_architecture_is_a_field():
    assert validate(sizes_alone("deepseek_v3")).values.keys() >= ARCHITECTURE - {
        *off_values("0.20")
    }


@pytest.mark.parametrize("name", ["llama4", "ernie4_5_moe", "minimax_m2", "qwen3_vl_moe", "glm4"])
def test_some_families_always_differ_from_megatrons_model(name):
    assert "HFC003" in codes(validate(sizes_alone(name)).warnings)


@pytest.mark.parametrize(
    ("name", "edit", "expected"),
    [
        (
            "llama",
            {"rope_scaling": {"rope_type": "llama3", "factor": 32.0}},
            {"use_rope_scaling": True, "rope_scaling_factor": 32.0},
        ),
        (
            "gpt_oss",
            {},
            {"yarn_rotary_scaling_factor": 32.0, "yarn_correction_range_round_to_int": False},
        ),
        ("minimax_m2", {"head_dim": 128, "rotary_dim": 64}, {"rotary_percent": 0.5}),
        (
            "glm_moe_dsa",
            {"index_topk_freq": 4, "index_skip_topk_offset": 3},
            {"dsa_indexer_topk_freq": 4, "dsa_indexer_skip_topk_offset": 3},
        ),
        (
            "llama4",
            {"interleave_moe_layer_step": 2, "no_rope_layers": []},
            {"moe_layer_freq": [0, 1] * 4, "no_rope_freq": [0, 0, 0, 1] * 2, "qk_l2_norm": True},
        ),
        (
            "step3p5",
            {
                "moe_layers_enum": "2,3,4,5,6,7",
                "rope_theta": [5e6, 1e4] * 4 + [5e6],
                "layer_types": ["full_attention", "sliding_attention"] * 4 + ["full_attention"],
                "sliding_window": 512,
                "num_nextn_predict_layers": 1,
            },
            {
                "moe_layer_freq": [0, 0, *[1] * 6],
                "rotary_base": 5e6,
                "window_attn_skip_freq": [0, 1] * 4,
            },
        ),
        (
            "mimo_v2_flash",
            {"hybrid_layer_pattern": [1, 0] * 4, "routed_scaling_factor": None},
            {"window_attn_skip_freq": 2, "hybrid_layer_pattern": None},
        ),
        ("exaone_moe", {}, {"window_attn_skip_freq": 4, "no_rope_freq": [0, 0, 0, 1] * 2}),
        (
            "nemotron_h",
            {"num_nextn_predict_layers": 2},
            {"hybrid_layer_pattern": "MEM*EM-E/*E/*E", "num_layers": 8},
        ),
        ("nemotron_h", {"hybrid_override_pattern": "M-*-"}, {"num_moe_experts": None}),
        (
            "deepseek_v4",
            {"compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 0], "num_hash_layers": 2},
            {"hybrid_layer_pattern": "WEWECEHECEHECEHE/WE", "moe_num_hash_layers": 2},
        ),
    ],
)
def test_a_familys_own_keys_reach_their_fields(name, edit, expected):
    report = validate(sizes_alone(name) | edit)
    assert report.ok, report.errors
    assert_values(report, **expected)


@pytest.mark.parametrize("inner", [["text_config"], ["thinker_config", "text_config"]])
def test_the_language_model_is_found_inside_a_multimodal_one(inner):
    values = sizes_alone("qwen3_vl_moe") | {"rope_scaling": {"mrope_section": [16, 8, 8]}}
    for key in reversed(inner):
        values = {key: values}
    report = validate(values | {"model_type": "qwen3_vl_moe"})
    assert_values(report, position_embedding_type="mrope", mrope_section=[16, 8, 8])


def test_deepseek_v4_is_a_hybrid_model_unless_it_is_told_not_to_be():
    report = validate(sizes_alone("deepseek_v4"), overrides={"seq_length": 4096})
    assert report.ok, report.errors
    assert_values(report, num_layers=16, hybrid_layer_pattern="HEHEHECEHECEHECE/WE")
    report = validate(sizes_alone("deepseek_v4"), overrides={"is_hybrid_model": False})
    assert_values(report, num_layers=8, csa_compress_ratios=[128, 128, *[128, 4] * 3, 0])


def test_an_older_release_reads_the_model_without_the_details_that_it_lacks():
    older = {"megatron_version": "0.18"}
    report = validate(sizes_alone("glm_moe_dsa"), overrides=older)
    assert report.ok, report.errors
    assert "dsa_indexer_rope_interleaved" in " ".join(found.message for found in report.warnings)
    assert validate({"bf16": True, **older}, model=sizes_alone("glm_moe_dsa")).ok


@pytest.mark.parametrize("name", FAMILIES)
def test_no_value_of_a_key_raises(name):
    """All keys at once, and then all but the sizes, which hide the others when they fail."""
    family = FAMILIES[name]
    spelt = [key for names in family.spellings.values() for key in names.split()]
    others = [*family.defaults, *spelt, "layer_types", "rope_scaling", "num_nextn_predict_layers"]
    for value in ("many", [1], {"factor": [], "rope_type": "yarn"}, -1, None):
        odd = dict.fromkeys(others, value)
        for values in (odd | sizes_alone(name), dict.fromkeys(sizes_alone(name), value) | odd):
            report = validate(values | {"model_type": name})
            assert report.errors or value is None


@pytest.mark.parametrize("outer", ["internvl", "internvl_chat"])
def test_a_wrapper_is_read_as_the_family_inside_it(outer):
    inner = sizes_alone("qwen3_moe")
    wrapped = {"model_type": outer, WRAPPERS[outer]: inner, "vision_config": {"hidden_size": 8}}
    assert validate(wrapped).values == validate(inner).values
    [error] = validate(wrapped | {WRAPPERS[outer]: {"model_type": "internlm2"}}).errors
    assert (error.code, "'internlm2'" in error.message) == ("HFC001", True)


@pytest.mark.parametrize(
    "config",
    [
        {
            "model_type": "internvl_chat",
            "tie_word_embeddings": True,
            "llm_config": sizes_alone("qwen3"),
        },
        {
            "model_type": "qwen2_5_omni",
            "thinker_config": {
                "tie_word_embeddings": False,
                "text_config": sizes_alone("qwen2_5_omni") | {"tie_word_embeddings": True},
            },
        },
    ],
)
def test_the_part_that_owns_the_output_layer_says_whether_it_is_tied(config):
    assert validate(config).values["share_embeddings_and_output_weights"] is False
