"""How rules work together: one finding for each mistake, the target, and migrations."""

import pytest

from moeconf import Environment, validate
from moeconf.rules.megatron.examples import EP2, FLEX, GROUPED, MOE, PP2, TP2, offloading, selective
from tests.config.corpus import BASE

SINGLE_WEIGHT = GROUPED | {"moe_use_grouped_tensor": True, "moe_single_grouped_weight": True}
OVERLAPPED = EP2 | {"moe_shared_expert_intermediate_size": 512, "moe_shared_expert_overlap": True}
HOST = {"cpu_offloading": True, "cpu_offloading_num_layers": 2}


def codes(values, **target):
    return [found.code for found in validate(BASE | values, env=Environment(**target)).errors]


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (MOE | {"moe_router_topk": 1}, "RTR001"),
        (MOE | {"moe_single_grouped_weight": True}, "MOE004"),
        (MOE | {"moe_single_grouped_bias": True, "add_bias_linear": True}, "MOE004"),
        (MOE | selective("moe_act"), "REC004"),
        (HOST | selective("mlp"), "OFF003"),
        (HOST | offloading("core_attn"), "OFF004"),
        (GROUPED | selective("moe") | offloading("expert_fc1"), "OFF007"),
        ({"sequence_parallel": True}, "PAR001"),
        ({"tensor_model_parallel_size": 0, "sequence_parallel": True}, "CFG004"),
        ({"tensor_model_parallel_size": 3}, "PAR002"),
        (EP2 | {"num_moe_experts": "eight"}, "CFG002"),
        (FLEX | {"moe_token_dispatcher_type": "flx", "moe_enable_deepep": True}, "CFG003"),
        (PP2 | {"pipeline_model_parallel_layout": "Et*4|t*4X"}, "PIP006"),
        (PP2 | {"pipeline_model_parallel_layout": "Et*4|t*2|t*2L"}, "PIP007"),
        (MOE | {"moe_router_group_topk": 2, "moe_router_num_groups": 3}, "RTR006"),
    ],
)
def test_one_mistake_gives_one_error(values, code):
    assert codes(values) == [code]


@pytest.mark.parametrize(
    "way_out",
    [
        {"moe_router_pre_softmax": True},
        {"moe_router_load_balancing_type": "sinkhorn"},
        {"moe_router_score_function": "sigmoid"},
    ],
)
def test_top1_routing_has_three_ways_out(way_out):
    assert codes(MOE | {"moe_router_topk": 1} | way_out) == []


def test_independent_mistakes_are_reported_together():
    mistakes = {
        "NUM001": {"fp16": True, "bf16": True},
        "PIP001": {"pipeline_model_parallel_size": 2},
        "ATT001": {"num_query_groups": 3},
        "REC001": {"recompute_granularity": "full"},
        "CFG004": {"hidden_dropout": 2},
    }
    values = {name: value for mistake in mistakes.values() for name, value in mistake.items()}
    assert sorted(codes(values)) == sorted(mistakes)


def test_a_bad_value_does_not_hide_its_neighbours_in_a_rule():
    values = {"transformer_impl": "inference_optimized", "normalization": "rms"}
    assert codes(values) == ["CFG003", "INF001"]


@pytest.mark.parametrize(
    ("values", "fix"),
    [
        ({"fused_residual_rmsnorm": True}, {"fused_residual_rmsnorm": False}),
        (selective("mla_up_proj", "mlp"), {"recompute_modules": ["mlp"]}),
        (selective("mla_up_proj"), {"recompute_granularity": None, "recompute_modules": None}),
        (HOST | selective("mlp"), {"cpu_offloading": False, "cpu_offloading_num_layers": 0}),
        (HOST | PP2, {"cpu_offloading": False, "cpu_offloading_num_layers": 0}),
        (
            FLEX | {"moe_token_dispatcher_type": "alltoall", "moe_enable_deepep": True},
            {"moe_token_dispatcher_type": "flex", "moe_enable_deepep": False},
        ),
    ],
)
def test_a_fix_leaves_the_model_alone_and_nothing_idle(values, fix):
    assert validate(BASE | values).errors[0].fix == fix


def test_the_fix_of_a_deprecation_means_the_same():
    for old in (
        {"enable_cuda_graph": True},
        {"cuda_graph_impl": "local", "cuda_graph_scope": "attn"},
        {"cuda_graph_impl": "local", "cuda_graph_modules": ["full_iteration_inference"]},
        MOE | {"moe_layer_recompute": True, "recompute_modules": ["layernorm"]},
        EP2 | {"moe_router_topk_limited_devices": 1},
        FLEX | {"moe_deepep_num_sms": 20},
    ):
        report = validate(BASE | old)
        (found,) = [found for found in report.warnings if found.code.startswith("DEP")]
        assert validate(BASE | old | found.fix).config == report.config


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (None, []),
        ({"torch": "2.0"}, []),
        ({"transformer_engine": "2.14.0+abc"}, []),
        ({"transformer_engine": "2.9"}, ["MOE007"]),
        ({"Transformer-Engine": "2.13.1"}, ["MOE007"]),
        ({"transformer_engine": None}, ["MOE007"]),
    ],
)
def test_version_rules_read_the_target(versions, expected):
    assert codes(SINGLE_WEIGHT, versions=versions) == expected


def test_a_rule_that_lacks_a_fact_is_listed_as_unchecked():
    assert "MOE007" in validate(BASE | SINGLE_WEIGHT).unchecked["version of transformer_engine"]


def test_this_process_is_not_the_target(monkeypatch):
    variable = "NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM"
    monkeypatch.setenv(variable, "1")
    values = EP2 | {
        "batch_invariant_mode": True,
        "params_dtype": "bfloat16",
        "attention_backend": "flash",
        "flash_attention_version": 3,
        "attention_dropout": 0,
    }
    assert codes(values) == codes(values, variables={}) == []
    assert codes(values, variables={variable: "1"}) == ["INV006"]


@pytest.mark.parametrize(
    ("values", "broken"),
    [
        (MOE | HOST | {"moe_layer_recompute": True}, "OFF003"),
        (MOE | {"moe_layer_recompute": True, "recompute_num_layers": 1}, "REC002"),
        (MOE | {"moe_layer_recompute": True, "recompute_modules": ["moe_act"]}, "REC004"),
        (MOE | TP2 | {"moe_layer_recompute": True, "distribute_saved_activations": True}, "REC003"),
        (
            OVERLAPPED | {"moe_layer_recompute": True, "recompute_modules": ["shared_experts"]},
            "REC007",
        ),
        (EP2 | {"num_moe_experts": 7, "moe_router_topk_limited_devices": 1}, "RTR006"),
        (EP2 | {"moe_router_topk_limited_devices": 4}, "RTR007"),
        ({"moe_router_topk_limited_devices": 1}, "RTR005"),
        ({"wide_residual": {"num_streams": 2}, "cuda_graph_modules": "full_iteration"}, "RES009"),
    ],
)
def test_what_slips_past_megatron_by_migration_is_a_launch_error(values, broken):
    found = validate(BASE | values).errors[0]
    assert (found.code, found.origin) == ("DEP009", "launch")
    assert broken in found.message
