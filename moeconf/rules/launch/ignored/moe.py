"""The switches of the MoE layer."""

from moeconf.config.subject import Subject
from moeconf.rules.launch.examples import (
    BF16,
    FLEX,
    MOE,
    SWIGLU,
)
from moeconf.rules.launch.ignored.switch import Switch, names
from moeconf.rules.launch.routing import BALANCING, GROUP_TOPK, GROUPS, WEIGHT


def _flex(c: Subject, backend: str) -> bool:
    return c.moe_token_dispatcher_type == "flex" and c.moe_flex_dispatcher_backend == backend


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
        names(
            "moe_router_topk moe_layer_freq moe_shared_expert_intermediate_size moe_latent_size "
            "moe_router_load_balancing_type moe_aux_loss_coeff moe_z_loss_coeff "
            "moe_router_score_function moe_router_enable_expert_bias moe_expert_capacity_factor"
        ),
        {"moe_router_topk": 4}, MOE,
    ),
    Switch(
        "IGN502", "shared_expert", "with moe_shared_expert_intermediate_size",
        lambda c: c.moe_shared_expert_intermediate_size,
        names(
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
        names(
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
        names("moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope"),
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
        names(
            "moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms "
            "moe_expert_rank_capacity_factor"
        ),
        {**FLEX, "moe_token_dispatcher_type": "alltoall", "moe_flex_dispatcher_num_sms": 16},
        {"moe_token_dispatcher_type": "flex"},
    ),
    Switch(
        "IGN511", "hybridep", "with the flex dispatcher's hybridep backend",
        lambda c: _flex(c, "hybridep"),
        names(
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
        names("moe_ncclep_zero_copy moe_ncclep_static_shape"),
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
        names(
            "moe_paged_stash_page_size moe_paged_stash_buffer_size_factor_cuda "
            "moe_paged_stash_buffer_size_factor_cpu"
        ),
        {**FLEX, "moe_paged_stash_page_size": 128},
        {"moe_paged_stash": True, "moe_flex_dispatcher_backend": "hybridep", **_FIXED_BUFFERS},
    ),
    Switch(
        "IGN538", "histogram_balancing", "where quantiles are estimated over the global batch",
        lambda c: c.moe_router_quantile_balancing_estimation_scope == "global_batch",
        ("moe_router_qb_num_bins",),
        {
            **MOE, BALANCING: "quantile_balancing", "moe_router_score_function": "sigmoid",
            "moe_router_qb_num_bins": 500,
        },
        {"moe_router_quantile_balancing_estimation_scope": "global_batch"},
    ),
    Switch(
        "IGN539", "shortcut", "with moe_shortcut_connection",
        lambda c: c.moe_shortcut_connection,
        ("moe_shortcut_disable_mtp",),
        {**MOE, "is_hybrid_model": True, "moe_shortcut_disable_mtp": True},
        {"moe_shortcut_connection": True},
    ),
    Switch(
        "IGN540", "inference_layers", "where transformer_impl is inference_optimized",
        lambda c: c.transformer_impl == "inference_optimized",
        ("inference_moe_router_backend",),
        {
            **MOE, "normalization": "RMSNorm", "moe_router_dtype": "fp32",
            "inference_moe_router_backend": "torch",
        },
        {"transformer_impl": "inference_optimized"},
    ),
    Switch(
        "IGN541", "expert_weight_shards", "where the experts' weights are sharded beyond ETP",
        lambda c: c.expert_gtp_weight_remat_size > 1,
        ("gtp_expert_remat_nccl_ub",),
        {**MOE, "gtp_expert_remat_nccl_ub": ["ag"]},
        {"expert_tensor_parallel_num_weight_shards": 2},
    ),
    Switch(
        "IGN542", "grouped_gemm", "with moe_grouped_gemm",
        lambda c: c.moe_grouped_gemm,
        ("moe_use_legacy_grouped_gemm",),
        {**MOE, **BF16, "moe_use_legacy_grouped_gemm": True}, {"moe_grouped_gemm": True},
    ),
)
# fmt: on
