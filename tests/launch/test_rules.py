"""The branches and the edges of launch rules, beyond the examples that they declare."""

import pytest

from moeconf import Environment, validate
from moeconf.config.catalog import OWNERS
from moeconf.rules import all_rules
from moeconf.rules.declare import EXAMPLE_BASE
from moeconf.rules.edits import CP, EP, ETP, FIRST, LAYOUT, PP, TP, VPP
from moeconf.rules.launch import examples as base
from moeconf.rules.launch.ignored import SWITCHES

MOE_TP = {**base.MOE, **base.TENSOR_PARALLEL}
MXFP8 = {**base.FP8, "fp8_recipe": "mxfp8"}
FP4 = {**base.BF16, "fp4": "e2m1"}
ODD_DENSE_FP8 = {
    **MOE_TP,
    **base.FP8,
    "fp8_recipe": "tensorwise",
    "ffn_hidden_size": 2080,
    "moe_layer_freq": "[0]+[1]*7",
}
NCCL_EP = {**base.FLEX, "moe_flex_dispatcher_backend": "ncclep"}
FIXED_NCCL_EP = {**NCCL_EP, **base.SWIGLU, "moe_expert_rank_capacity_factor": 1.5}
FUSED = {"moe_grouped_gemm": True, "use_transformer_engine_op_fuser": True}
WINDOW_CP = {CP: 2, "window_size": [127, 0], "window_attn_skip_freq": 2}
LOSSES = "moe_router_load_balancing_type"
WEIGHTS = {"moe_aux_loss_coeff": [0.1, 0.1]}
OLD_ENGINE = {"versions": {"transformer_engine": "2.5"}}
HUGE = {**base.MOE, **base.BF16, "hidden_size": 8192, "moe_ffn_hidden_size": 16384}


def launch_findings(edit, **env):
    report = validate(EXAMPLE_BASE | edit, env=Environment(**env))
    assert [d for d in report.errors if d.origin != "launch"] == []
    return [d for d in report.diagnostics if d.origin == "launch"]


@pytest.mark.parametrize(
    ("code", "edit", "env"),
    [
        ("MOE501", {**base.MOE, "moe_layer_freq": [1] * 9, "mtp_num_layers": 1}, {}),
        ("MOE501", {**base.MOE, "moe_layer_freq": [2] * 8}, {}),
        ("MOE501", {**base.MOE, "moe_layer_freq": []}, {}),
        ("ATT502", {"experimental_attention_variant": "gdn2", "activation_func": "silu"}, {}),
        ("ATT503", {"window_size": [7, 0], "window_attn_skip_freq": [1, 0] * 5}, {}),
        ("PAR501", {"tensor_parallel_num_weight_shards": 4}, {"gpus": 6}),
        ("PAR502", {**base.MOE, "expert_tensor_parallel_num_weight_shards": 4}, {"gpus": 6}),
        ("PAR504", {**MOE_TP, "moe_shared_expert_intermediate_size": 1022}, {}),
        ("PAR505", {TP: 4, "hidden_size": 1022, "kv_channels": 64, "mtp_num_layers": 1}, {}),
        ("PAR505", {**base.MLA, TP: 4, "mla_down_proj_fusion": True, "q_lora_rank": 510}, {}),
        ("PIP502", {LAYOUT: "Et*4|t*4L"}, {}),
        ("PIP502", {VPP: 1}, {}),
        ("PIP507", {**base.PIPELINE, "fp16": True}, {}),
        ("BAT501", {"micro_batch_size": 4, "global_batch_size": 6}, {}),
        ("RTR507", {**base.MOE, **WEIGHTS, LOSSES: ["aux_loss", "sinkhorn"]}, {}),
        ("RTR507", {**base.MOE, **WEIGHTS, LOSSES: ["aux_loss", "aux_loss"]}, {}),
        ("RTR507", {**base.MOE, LOSSES: ["seq_aux_loss"], "moe_aux_loss_coeff": [0]}, {}),
        ("RTR508", {**base.MOE, "moe_router_force_biased": 0.0}, {}),
        ("DSP502", {**base.FLEX, "num_moe_experts": 12, EP: 6}, {}),
        ("DSP502", {**NCCL_EP, EP: 1}, {}),
        ("DSP503", {**base.FLEX, "bf16": False, "params_dtype": "float32"}, {}),
        ("DSP507", {**NCCL_EP, "moe_expert_capacity_factor": 1.0}, {}),
        ("DSP507", FIXED_NCCL_EP, {}),
        ("DSP507", {**FIXED_NCCL_EP, **FUSED, **base.FP8}, {"device": "h100"}),
        ("FUS503", {**MOE_TP, **base.SWIGLU, **FUSED}, {}),
        ("CTX501", {CP: 2, "attention_backend": "unfused"}, {}),
        ("CTX504", {CP: 2, "num_query_groups": 1, "cp_comm_type": ["p2p", "a2a"] * 4}, {}),
        ("CTX505", {**WINDOW_CP, "cp_comm_type": ["p2p", "a2a"] * 4}, {}),
        ("IMP503", {**base.MOE, "moe_router_fusion": True}, OLD_ENGINE),
        ("REC502", {"cpu_offloading": True}, {}),
        ("QNT502", FP4, {"device": "h200"}),
        ("QNT502", {**base.FP8, "fp8_recipe": "blockwise"}, {"device": "l40s"}),
        ("QNT503", ODD_DENSE_FP8, {}),
        ("QNT503", {**MXFP8, **MOE_TP, "moe_shared_expert_intermediate_size": 1088}, {}),
        ("QNT503", {**base.FP8, "hidden_size": 1000, "kv_channels": 64, "ffn_hidden_size": 64}, {}),
        ("QNT504", {**MXFP8, CP: 2, "seq_length": 4128, "micro_batch_size": 1}, {}),
        ("MEM501", HUGE, {"device": "h100"}),
    ],
)
def test_fault_is_found(code, edit, env):
    assert [found.code for found in launch_findings(edit, **env)] == [code]


@pytest.mark.parametrize(
    ("edit", "env"),
    [
        (
            {
                "recompute_granularity": "full",
                "recompute_method": "uniform",
                "recompute_num_layers": 3,
            },
            {},
        ),
        ({TP: 8, "num_query_groups": 2}, {}),
        ({**MOE_TP, "ffn_hidden_size": 4098}, {}),  # no layer is dense
        ({**ODD_DENSE_FP8, "first_last_layers_bf16": True}, {}),
        ({**base.PIPELINE, "num_layers": 7, "is_hybrid_model": True}, {}),
        ({FIRST: 8}, {}),
        ({TP: 4, "seq_length": 4098}, {}),
        ({**base.TENSOR_PARALLEL, "seq_length": 4098, "variable_seq_lengths": True}, {}),
        ({**base.MOE, EP: 8, "micro_batch_size": 2, "global_batch_size": 24}, {}),
        (
            {"tensor_parallel_num_weight_shards": 4, "micro_batch_size": 1, "global_batch_size": 8},
            {"gpus": 8},
        ),
        ({**base.MLA, "num_attention_heads": 12}, {}),
        ({**base.MLA, "num_query_groups": 4, "is_hybrid_model": True}, {}),
        ({**base.GDN, "activation_func": "gelu", "linear_attention_freq": 1}, {}),  # none is linear
        ({**base.GDN, "activation_func": "gelu", "is_hybrid_model": True}, {}),
        ({**base.MOE, LOSSES: "aux_loss", "moe_aux_loss_coeff": 0.0}, {}),
        ({**base.MOE, "moe_router_num_groups": 1}, {}),
        ({**base.FLEX, EP: 1, ETP: 2}, {}),
        ({**base.FLEX, "params_dtype": "float32"}, {}),  # bf16 casts the weights
        (
            {**base.FLEX, "num_moe_experts": 12, EP: 12, "moe_flex_dispatcher_backend": "hybridep"},
            {},
        ),
        ({**base.MOE, EP: 8}, {}),
        ({**WINDOW_CP, "cp_comm_type": ["a2a", "p2p"] * 4}, {}),
        ({"deterministic_mode": True}, {"variables": {"OTHER": "1"}}),
        (base.FP8, {"device": "l40s"}),
        (base.FP8, {"device": "cuda"}),
        (FP4, {"device": "b200"}),
        (HUGE, {"device": "cpu"}),
        ({**HUGE, "is_hybrid_model": True}, {"device": "h100"}),
        ({"recompute_modules": ["core_attn"], PP: 1, "microbatch_group_size_per_vp_stage": 1}, {}),
    ],
)
def test_healthy_neighbour_is_silent(edit, env):
    assert launch_findings(edit, **env) == []


@pytest.mark.parametrize("switch", SWITCHES, ids=lambda switch: switch.name)
def test_ignored_settings_name_real_fields(switch):
    assert {*switch.dependents, *switch.turn_on} <= OWNERS.keys()


def test_resolved_values_draw_no_warning_that_the_given_ones_did_not():
    config = validate(EXAMPLE_BASE | base.MOE | base.PIPELINE).config
    assert launch_findings(config.to_dict()) == []


def test_grid_shows_its_arithmetic_and_the_gpu_counts_that_fit():
    (found,) = launch_findings({**MOE_TP, EP: 4}, gpus=24)
    assert "ETP 4 x EP 4 x PP 1 = 16, which does not divide the 24 GPUs" in found.message
    assert "copies TP" in found.message
    assert "16 or 32 GPUs" in found.hint


def test_only_facts_that_mattered_are_listed_as_unchecked():
    def launch_codes(edit):
        unchecked = validate(EXAMPLE_BASE | edit).unchecked
        return {
            fact: launch
            for fact, codes in unchecked.items()
            if (launch := [code for code in codes if all_rules()[code].origin == "launch"])
        }

    assert launch_codes({}) == {"device": ["MEM501"]}
    assert launch_codes({TP: 2}) == {"gpus": ["PAR501"], "device": ["MEM501"]}
