"""Mistakes that people make, and what they are told."""

import pytest

from moeconf import Environment, MoEConfig, load, validate
from moeconf.rules.declare import EXAMPLE_BASE
from tests.readers.helpers import DENSE, check, codes, only_error


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("activation_func: SwiGLU", {"activation_func": "silu", "gated_linear_unit": True}),
        ("activation_func: geglu", {"activation_func": "gelu", "gated_linear_unit": True}),
        ("activation_func: swish", {"activation_func": "silu"}),
        ("ignored_rules: RTR004", {"ignored_rules": ["RTR004"]}),
        ("recompute_modules: layernorm,mlp", {"recompute_modules": ["layernorm", "mlp"]}),
        ("recompute_modules: '[layernorm mlp]'", {"recompute_modules": ["layernorm", "mlp"]}),
        ("recompute_modules: everything", None),
    ],
)
def test_the_fix_is_what_was_meant(tmp_path, line, fix):
    assert only_error(check(tmp_path, DENSE + line)).fix == fix


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("name: CI\non: [push]\njobs: {}\n", "none of the 3 keys"),
        ("net: {num_layers: 8, hidden_size: 1024}\n", "below 'net'"),
    ],
)
def test_a_file_of_another_kind_gets_one_finding(tmp_path, content, words):
    assert words in only_error(check(tmp_path, content)).message


def test_a_file_in_another_projects_names_gets_ours(tmp_path):
    report = check(tmp_path, "n_layers: 8\nd_model: 1024\nn_heads: 16\n")
    assert [found.hint for found in report.errors] == [f"Did you mean {n}?" for n in EXAMPLE_BASE]


@pytest.mark.parametrize("gap", [":", ":\xa0", " = "])
def test_a_slip_in_the_first_key_is_shown_there(tmp_path, gap):
    found = only_error(check(tmp_path, f"# Model\nbf16{gap}true\n\n# Sizes\n{DENSE}"))
    assert (found.code, found.location.line) == ("FIL002", 2)


def test_a_mapping_may_interpolate_inside_a_list():
    config = load(EXAMPLE_BASE | {"window_size": ["${hidden_size}", 0]})
    assert config.window_size == (1024, 0)


def test_bridge_takes_overrides_of_its_other_sections(tmp_path):
    overrides = {"optimizer.lr": 0.1, "train.micro_batch_size": 2}
    report = check(tmp_path, "model: {seq_length: 8}", overrides=overrides)
    assert (report.ok, report.values["micro_batch_size"]) == (True, 2)
    assert not check(tmp_path, "model: {seq_length: 8}", overrides={"model.seq_lenght": 2}).ok


def test_a_config_can_be_checked_for_another_target():
    experts = {"num_moe_experts": 8, "moe_ffn_hidden_size": 64, "expert_model_parallel_size": 8}
    config = MoEConfig(**EXAMPLE_BASE, **experts)
    assert validate(config, env=Environment(gpus=8)).config == config
    assert codes(validate(config, env=Environment(gpus=4)).errors) == ["PAR502"]
    assert load(config, overrides={"hidden_size": 2048}).ffn_hidden_size == 8192


@pytest.mark.parametrize(
    ("name", "value"), [("cls", "MoEConfig"), ("env", {"gpus": 8}), ("overrides", ["bf16=true"])]
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        validate(EXAMPLE_BASE, **{name: value})


def test_a_forgotten_number_of_experts_is_one_finding(tmp_path):
    experts = "moe_ffn_hidden_size: 512\nmoe_router_topk: 4\n"
    assert codes(check(tmp_path, DENSE + experts).diagnostics) == ["MOE002"]
    split = DENSE + experts + "expert_model_parallel_size: 8\n"
    assert codes(check(tmp_path, split).diagnostics) == ["PAR004"]


@pytest.mark.parametrize(
    "half", ["num_layers_in_first_pipeline_stage: 1", "account_for_loss_in_pipeline_split: true"]
)
def test_a_recipe_may_supply_the_other_half_of_an_uneven_split(tmp_path, half):
    model = f"model: {{num_layers: 6, pipeline_model_parallel_size: 4, {half}}}"
    assert check(tmp_path, model).errors == []
