"""Settings that Megatron never reads, because the switch that they belong to is off."""

import copy
import operator
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

from moeconf.config.catalog import declared
from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Edit
from moeconf.model.layers import LINEAR_ATTENTION
from moeconf.rules.declare import Check, Problem, Problems, Rule
from moeconf.rules.edits import CP, VPP
from moeconf.rules.launch.examples import (
    DSA,
    FLEX,
    FP8,
    GDN,
    MLA,
    MOE,
    PIPELINE,
    SWIGLU,
    TENSOR_PARALLEL,
)
from moeconf.rules.launch.routing import BALANCING, GROUP_TOPK, GROUPS, WEIGHT


class Switch(NamedTuple):
    """A condition, and the fields that are read only while it holds."""

    code: str
    name: str
    condition: str
    """Completes "it applies only ..."."""
    holds: Callable[[Subject], object]
    dependents: tuple[str, ...]
    example: Edit
    """Sets a dependent while the switch is off."""
    turn_on: Edit
    """Turns the example's switch on. Its first key is the switch that findings name."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _flex(c: Subject, backend: str) -> bool:
    return c.moe_token_dispatcher_type == "flex" and c.moe_flex_dispatcher_backend == backend


FP8_SETTINGS = _names(
    "fp8_recipe fp8_margin fp8_amax_history_len fp8_amax_compute_algo fp8_wgrad "
    "fp8_multi_head_attention fp8_quantizer_factory"
)
QUANTIZATION_SETTINGS = _names("first_last_layers_bf16 fp8_dot_product_attention tp_only_amax_red")
_FIXED_BUFFERS = {
    **SWIGLU,
    "moe_expert_rank_capacity_factor": 1.5,
    "moe_grouped_gemm": True,
    "use_transformer_engine_op_fuser": True,
}

# fmt: off
SWITCHES = (
    Switch(
        "IGN501", "experts", "in a model with num_moe_experts",
        lambda c: c.num_moe_experts,
        _names(
            "moe_router_topk moe_layer_freq moe_shared_expert_intermediate_size moe_latent_size "
            "moe_router_load_balancing_type moe_aux_loss_coeff moe_z_loss_coeff "
            "moe_router_score_function moe_router_enable_expert_bias moe_expert_capacity_factor"
        ),
        {"moe_router_topk": 4}, MOE,
    ),
    Switch(
        "IGN502", "shared_expert", "with moe_shared_expert_intermediate_size",
        lambda c: c.moe_shared_expert_intermediate_size,
        _names(
            "moe_shared_expert_overlap moe_shared_expert_gate use_grouped_gemm_for_shared_expert "
            "moe_shared_expert_glu_interleave_size"
        ),
        {**MOE, "moe_shared_expert_gate": True}, {"moe_shared_expert_intermediate_size": 1024},
    ),
    Switch(
        "IGN503", "group_routing", f"with {GROUP_TOPK}",
        lambda c: c.moe_router_group_topk or c.moe_router_num_groups in (0, 1),
        (GROUPS,),
        {**MOE, GROUPS: 4}, {GROUP_TOPK: 2},
    ),
    Switch(
        "IGN504", "topk_routing", "where balancing is not sinkhorn",
        lambda c: c.moe_router_load_balancing_type != "sinkhorn",
        _names(
            "moe_router_group_topk moe_router_score_function moe_router_topk_scaling_factor "
            "moe_router_enable_expert_bias"
        ),
        {**MOE, BALANCING: "sinkhorn", "moe_router_topk_scaling_factor": 2.5}, {BALANCING: "none"},
    ),
    Switch(
        "IGN505", "aux_loss", "where balancing is an auxiliary loss",
        lambda c: c.moe_router_load_balancing_type not in ("none", "quantile_balancing"),
        (WEIGHT,),
        {**MOE, BALANCING: "none", WEIGHT: 0.01}, {BALANCING: "aux_loss"},
    ),
    Switch(
        "IGN506", "expert_bias", "with moe_router_enable_expert_bias",
        lambda c: c.moe_router_enable_expert_bias or c.moe_router_bias_update_rate == 0,
        ("moe_router_bias_update_rate",),
        {**MOE, "moe_router_score_function": "sigmoid", "moe_router_bias_update_rate": 0.01},
        {"moe_router_enable_expert_bias": True},
    ),
    Switch(
        "IGN507", "quantile_balancing", "where balancing is quantile_balancing",
        lambda c: c.moe_router_load_balancing_type == "quantile_balancing",
        ("moe_router_quantile_balancing_ema",),
        {**MOE, "moe_router_quantile_balancing_ema": 0.9}, {BALANCING: "quantile_balancing"},
    ),
    Switch(
        "IGN508", "expert_capacity", "with moe_expert_capacity_factor",
        lambda c: c.moe_expert_capacity_factor is not None,
        ("moe_token_drop_policy",),
        {**MOE, "moe_token_drop_policy": "position"}, {"moe_expert_capacity_factor": 1.25},
    ),
    Switch(
        "IGN509", "hash_routing", "with moe_num_hash_layers",
        lambda c: c.moe_num_hash_layers,
        ("hash_moe_vocab_size",),
        {**MOE, "hash_moe_vocab_size": 1024}, {"moe_num_hash_layers": 1},
    ),
    Switch(
        "IGN510", "flex_dispatcher", "where moe_token_dispatcher_type is flex",
        lambda c: c.moe_token_dispatcher_type == "flex" or not c.moe_flex_dispatcher_backend,
        _names(
            "moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms "
            "moe_expert_rank_capacity_factor"
        ),
        {**FLEX, "moe_token_dispatcher_type": "alltoall", "moe_flex_dispatcher_num_sms": 16},
        {"moe_token_dispatcher_type": "flex"},
    ),
    Switch(
        "IGN511", "hybridep", "with the flex dispatcher's hybridep backend",
        lambda c: _flex(c, "hybridep"),
        _names(
            "moe_permute_fusion_into_hybridep moe_hybridep_pad_uneven_dispatch_inputs "
            "moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute "
            "moe_hybridep_num_sms_preprocessing moe_hybridep_routing_map_mode"
        ),
        {**FLEX, "moe_permute_fusion_into_hybridep": True},
        {"moe_flex_dispatcher_backend": "hybridep"},
    ),
    Switch(
        "IGN512", "ncclep", "with the flex dispatcher's ncclep backend",
        lambda c: _flex(c, "ncclep"),
        ("moe_ncclep_zero_copy",),
        {**FLEX, "moe_ncclep_zero_copy": True},
        {"moe_flex_dispatcher_backend": "ncclep", **_FIXED_BUFFERS},
    ),
    Switch(
        "IGN513", "grouped_experts", "to gated experts with moe_grouped_gemm",
        lambda c: c.moe_grouped_gemm and c.gated_linear_unit,
        ("moe_mlp_glu_interleave_size",),
        {**MOE, "gated_linear_unit": True, "moe_mlp_glu_interleave_size": 32},
        {"moe_grouped_gemm": True},
    ),
    Switch(
        "IGN514", "paged_stash", "with moe_paged_stash",
        lambda c: c.moe_paged_stash,
        _names(
            "moe_paged_stash_page_size moe_paged_stash_buffer_size_factor_cuda "
            "moe_paged_stash_buffer_size_factor_cpu"
        ),
        {**FLEX, "moe_paged_stash_page_size": 128},
        {"moe_paged_stash": True, "moe_flex_dispatcher_backend": "hybridep", **_FIXED_BUFFERS},
    ),
    Switch(
        "IGN515", "selective_recompute", "where recompute_granularity is selective",
        lambda c: c.recompute_granularity == "selective" or not c.recompute_modules,
        ("recompute_modules",),
        {"recompute_modules": ["mlp"]}, {"recompute_granularity": "selective"},
    ),
    Switch(
        "IGN516", "full_recompute", "where recompute_granularity is full",
        # Under selective recompute, Megatron's constructor refuses a number of layers.
        lambda c: c.recompute_granularity == "full"
        or (c.recompute_granularity and c.recompute_num_layers is not None),
        _names("recompute_method recompute_num_layers distribute_saved_activations"),
        {"recompute_method": "uniform", "recompute_num_layers": 1},
        {"recompute_granularity": "full"},
    ),
    Switch(
        "IGN517", "layer_offloading", "with cpu_offloading",
        lambda c: c.cpu_offloading,
        _names("cpu_offloading_num_layers cpu_offloading_double_buffering"),
        {"cpu_offloading_num_layers": 2}, {"cpu_offloading": True},
    ),
    Switch(
        "IGN518", "module_offloading", "with fine_grained_activation_offloading",
        lambda c: c.fine_grained_activation_offloading,
        _names(
            "offload_modules min_offloaded_tensor_size activation_offload_fraction "
            "delta_offload_bytes_across_pp_ranks delay_offload_until_cuda_graph "
            "fine_grained_offloading_max_inflight_offloads"
        ),
        {"offload_modules": ["core_attn"]}, {"fine_grained_activation_offloading": True},
    ),
    Switch(
        "IGN519", "fp8", "with fp8",
        lambda c: c.fp8,
        FP8_SETTINGS,
        {"fp8_recipe": "tensorwise"}, {"fp8": "hybrid"},
    ),
    Switch(
        "IGN520", "fp4", "with fp4",
        lambda c: c.fp4,
        _names("fp4_recipe fp4_quantizer_factory"),
        {"fp4_recipe": "custom", "fp4_quantizer_factory": "my.factory"}, {"fp4": "e2m1"},
    ),
    Switch(
        "IGN521", "quantization", "with fp8 or fp4",
        lambda c: c.fp8 or c.fp4,
        QUANTIZATION_SETTINGS,
        {"fp8_dot_product_attention": True}, {"fp8": "hybrid"},
    ),
    Switch(
        "IGN522", "bf16_edge_layers", "with first_last_layers_bf16",
        lambda c: c.first_last_layers_bf16,
        _names("num_layers_at_start_in_bf16 num_layers_at_end_in_bf16"),
        {**FP8, "fp8_recipe": "tensorwise", "num_layers_at_start_in_bf16": 2},
        {"first_last_layers_bf16": True},
    ),
    Switch(
        "IGN523", "transformer_engine", "where transformer_impl is not local",
        lambda c: c.transformer_impl != "local",
        _names("moe_grouped_gemm fp8 fp4 use_transformer_engine_op_fuser"),
        {**FP8, "transformer_impl": "local"}, {"transformer_impl": "transformer_engine"},
    ),
    Switch(
        "IGN524", "sliding_window", "with window_size",
        lambda c: c.window_size,
        ("window_attn_skip_freq",),
        {"window_attn_skip_freq": 2}, {"window_size": [127, 0]},
    ),
    Switch(
        "IGN525", "linear_attention", "where experimental_attention_variant is gdn or gdn2",
        lambda c: c.experimental_attention_variant in LINEAR_ATTENTION,
        ("linear_attention_freq",),
        {"linear_attention_freq": 4}, GDN,
    ),
    Switch(
        "IGN526", "sparse_attention", "where experimental_attention_variant is dsa or dsv4_hybrid",
        lambda c: c.experimental_attention_variant in ("dsa", "dsv4_hybrid") or c.is_hybrid_model,
        _names(
            "dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk dsa_indexer_loss_coeff "
            "csa_compress_ratios"
        ),
        {**MLA, "dsa_indexer_topk": 64}, DSA,
    ),
    Switch(
        "IGN527", "qk_clip", "with qk_clip",
        lambda c: c.qk_clip,
        _names("qk_clip_alpha qk_clip_threshold"),
        {"qk_clip_threshold": 50}, {"qk_clip": True},
    ),
    Switch(
        "IGN528", "gated_activation", "with gated_linear_unit",
        lambda c: c.gated_linear_unit,
        _names("glu_linear_offset activation_func_clamp_value"),
        {"glu_linear_offset": 1.0}, {"gated_linear_unit": True},
    ),
    Switch(
        "IGN529", "mtp", "with mtp_num_layers",
        lambda c: c.mtp_num_layers or c.is_hybrid_model,
        _names("mtp_loss_scaling_factor mtp_use_repeated_layer mtp_detach_heads keep_mtp_in_bf16"),
        {"mtp_loss_scaling_factor": 0.3}, {"mtp_num_layers": 1},
    ),
    Switch(
        "IGN530", "mup", "with use_mup",
        lambda c: c.use_mup,
        _names(
            "mup_base_hidden_size mup_embedding_mult mup_output_mult mup_base_head_dim "
            "mup_attn_scale_power"
        ),
        {"mup_base_hidden_size": 256}, {"use_mup": True},
    ),
    Switch(
        "IGN531", "hyper_connections", "with enable_mhc_connections",
        lambda c: c.enable_mhc_connections,
        _names("mhc_num_residual_streams mhc_sinkhorn_iterations mhc_init_gating_factor"),
        {"mhc_num_residual_streams": 2}, {"enable_mhc_connections": True},
    ),
    Switch(
        "IGN532", "context_parallelism", f"with {CP} above 1",
        lambda c: c.context_parallel_size > 1 or c.cp_comm_type in ("p2p", ["p2p"]),
        ("cp_comm_type",),
        {"cp_comm_type": "a2a"}, {CP: 2},
    ),
    Switch(
        "IGN533", "interleaving", "with virtual pipeline stages",
        lambda c: c.virtual_pipeline_model_parallel_size
        or c.microbatch_group_size_per_vp_stage == 1,
        ("microbatch_group_size_per_vp_stage",),
        {**PIPELINE, "microbatch_group_size_per_vp_stage": 8}, {VPP: 2},
    ),
    Switch(
        "IGN534", "deferred_embedding_gradient", "with defer_embedding_wgrad_compute",
        lambda c: c.defer_embedding_wgrad_compute,
        ("wgrad_deferral_limit",),
        {**PIPELINE, "wgrad_deferral_limit": 8},
        {"defer_embedding_wgrad_compute": True, "gradient_accumulation_fusion": True},
    ),
    Switch(
        "IGN535", "cuda_graphs", "where cuda_graph_impl is not none",
        lambda c: c.cuda_graph_impl != "none" or not c.cuda_graph_modules,
        ("cuda_graph_modules",),
        {"cuda_graph_modules": ["attn"]}, {"cuda_graph_impl": "local"},
    ),
    Switch(
        "IGN536", "hierarchical_exchange", "where cp_comm_type is a2a+p2p",
        lambda c: c.context_parallel_size == 1 or "a2a+p2p" in (c.cp_comm_type or ()),
        ("hierarchical_context_parallel_sizes",),
        {CP: 4, "hierarchical_context_parallel_sizes": [2, 2]}, {"cp_comm_type": "a2a+p2p"},
    ),
    Switch(
        "IGN537", "sequence_parallelism", "with sequence_parallel",
        lambda c: c.sequence_parallel,
        ("tp_comm_overlap",),
        {"tp_comm_overlap": True}, {"sequence_parallel": True, **TENSOR_PARALLEL},
    ),
)
# fmt: on


def _is_set(c: Subject, field: str) -> bool:
    try:
        return c.changed(field) and getattr(c.given, field) is not None
    except Unknown:  # left open or already refused: either way, not silently ignored
        return False


def unset(c: Subject, fields: Iterable[str]) -> dict[str, Any]:
    """The edit that returns those of `fields` that were set to their defaults."""
    return {name: copy.copy(declared(name).default) for name in fields if _is_set(c, name)}


def _check_of(switch: Switch) -> Check:
    read = operator.attrgetter(*switch.dependents)
    untouched = read(
        SimpleNamespace(**{name: declared(name).default for name in switch.dependents})
    )

    def check(c: Subject) -> Problems:
        try:  # one comparison settles it for nearly every config
            if read(c.given) == untouched or switch.holds(c):
                return
        except Unknown:
            pass
        idle = [name for name in switch.dependents if _is_set(c, name) and name not in c.defaulted]
        if idle and not switch.holds(c):
            one = len(idle) == 1
            yield Problem(
                f"{', '.join(idle)} {'has' if one else 'have'} no effect: "
                f"{'it applies' if one else 'they apply'} only {switch.condition}",
                (*idle, next(iter(switch.turn_on))),
                fixes=[unset(c, idle)],
            )

    return check


IGNORED = [
    Rule(
        switch.code,
        f"ignored_without_{switch.name}",
        "launch",
        "warning",
        f"These settings apply only {switch.condition}, and otherwise Megatron passes over them in "
        f"silence: {', '.join(switch.dependents)}.",
        "Turn on what it belongs to, or remove it.",
        _check_of(switch),
        bad=switch.example,
        good=switch.turn_on,
    )
    for switch in SWITCHES
]
