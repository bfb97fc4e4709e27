"""The switches outside the MoE layer."""

from moeconf.model.layers import LINEAR_ATTENTION
from moeconf.rules.edits import CP, VPP
from moeconf.rules.launch.examples import (
    DSA,
    FP8,
    GDN,
    MLA,
    PIPELINE,
    TENSOR_PARALLEL,
)
from moeconf.rules.launch.ignored.switch import Switch, names

FP8_SETTINGS = names(
    "fp8_recipe fp8_margin fp8_amax_history_len fp8_amax_compute_algo fp8_wgrad "
    "fp8_multi_head_attention fp8_quantizer_factory fp8_recipe_attrs"
)
QUANTIZATION_SETTINGS = names("first_last_layers_bf16 fp8_dot_product_attention tp_only_amax_red")

# fmt: off
SWITCHES = (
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
        names("recompute_method recompute_num_layers distribute_saved_activations"),
        {"recompute_method": "uniform", "recompute_num_layers": 1},
        {"recompute_granularity": "full"},
    ),
    Switch(
        "IGN517", "layer_offloading", "with cpu_offloading",
        lambda c: c.cpu_offloading,
        names("cpu_offloading_num_layers cpu_offloading_double_buffering"),
        {"cpu_offloading_num_layers": 2}, {"cpu_offloading": True},
    ),
    Switch(
        "IGN518", "module_offloading", "with fine_grained_activation_offloading",
        lambda c: c.fine_grained_activation_offloading,
        names(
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
        names("fp4_recipe fp4_quantizer_factory fp4_recipe_attrs"),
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
        names("num_layers_at_start_in_bf16 num_layers_at_end_in_bf16"),
        {**FP8, "fp8_recipe": "tensorwise", "num_layers_at_start_in_bf16": 2},
        {"first_last_layers_bf16": True},
    ),
    Switch(
        "IGN523", "transformer_engine", "where transformer_impl is not local",
        lambda c: c.transformer_impl != "local",
        names("moe_grouped_gemm fp8 fp4 use_transformer_engine_op_fuser"),
        {**FP8, "transformer_impl": "local"}, {"transformer_impl": "transformer_engine"},
        since="0.17",
    ),
    Switch(
        "IGN524", "sliding_window", "with window_size",
        lambda c: c.window_size,
        ("window_attn_skip_freq",),
        {"window_attn_skip_freq": 2}, {"window_size": [127, 0]},
    ),
    Switch(
        "IGN525", "linear_attention", "where experimental_attention_variant is a gated delta net",
        lambda c: c.experimental_attention_variant in LINEAR_ATTENTION,
        ("linear_attention_freq",),
        {"linear_attention_freq": 4}, GDN,
    ),
    Switch(
        "IGN526", "sparse_attention", "where experimental_attention_variant is dsa or dsv4_hybrid",
        lambda c: c.experimental_attention_variant in ("dsa", "dsv4_hybrid") or c.is_hybrid_model,
        names(
            "dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk dsa_indexer_loss_coeff "
            "csa_compress_ratios dsa_indexer_kpool dsa_indexer_qk_proj_use_quantization "
            "mla_proj_use_quantization"
        ),
        {**MLA, "dsa_indexer_topk": 64}, DSA,
    ),
    Switch(
        "IGN527", "qk_clip", "with qk_clip",
        lambda c: c.qk_clip,
        names("qk_clip_alpha qk_clip_threshold"),
        {"qk_clip_threshold": 50}, {"qk_clip": True},
    ),
    Switch(
        "IGN528", "gated_activation", "with gated_linear_unit",
        lambda c: c.gated_linear_unit,
        names("glu_linear_offset activation_func_clamp_value"),
        {"glu_linear_offset": 1.0}, {"gated_linear_unit": True},
    ),
    Switch(
        "IGN529", "mtp", "with mtp_num_layers",
        lambda c: c.mtp_num_layers or c.is_hybrid_model,
        names(
            "mtp_loss_scaling_factor mtp_use_repeated_layer mtp_detach_heads keep_mtp_in_bf16 "
            "mtp_ce_loss_weight mtp_normalize_loss_by_main_tokens mtp_loss_early_backward"
        ),
        {"mtp_loss_scaling_factor": 0.3}, {"mtp_num_layers": 1},
    ),
    Switch(
        "IGN530", "mup", "with use_mup",
        lambda c: c.use_mup,
        names(
            "mup_base_hidden_size mup_embedding_mult mup_output_mult mup_base_head_dim "
            "mup_attn_scale_power"
        ),
        {"mup_base_hidden_size": 256}, {"use_mup": True},
    ),
    Switch(
        "IGN531", "hyper_connections", "with enable_mhc_connections",
        lambda c: c.enable_mhc_connections,
        names(
            "mhc_num_residual_streams mhc_sinkhorn_iterations mhc_init_gating_factor "
            "mhc_norm_eps_inside_sqrt mhc_keep_mappings_in_fp32 mhc_learned_output_contract"
        ),
        {"mhc_num_residual_streams": 2}, {"enable_mhc_connections": True},
    ),
    Switch(
        "IGN532", "context_parallelism", f"with {CP} above 1",
        # Sinks work with a2a alone, so a config may name it ahead of any CP.
        lambda c: c.context_parallel_size > 1 or c.cp_comm_type in ("p2p", ["p2p"])
        or (c.cp_comm_type == "a2a" and c.softmax_type != "vanilla"),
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
    Switch(
        "IGN543", "quantized_layers", "where transformer_impl is not local",
        lambda c: c.transformer_impl != "local",
        names("fp8 fp4"),
        {**FP8, "transformer_impl": "local"}, {"transformer_impl": "transformer_engine"},
        until="0.16",
    ),
    Switch(
        "IGN544", "graph_capture", "where cuda_graph_impl is not none",
        lambda c: c.cuda_graph_impl != "none" or not c.cuda_graph_scope,
        ("cuda_graph_scope",),
        {"cuda_graph_scope": ["attn"]}, {"cuda_graph_impl": "transformer_engine"},
        until="0.17",
    ),
    Switch(
        "IGN545", "engine_graphs", "where cuda_graph_impl is transformer_engine",
        lambda c: c.cuda_graph_impl == "transformer_engine",
        ("cuda_graph_pair_hybrid_layers",),
        {"is_hybrid_model": True, "cuda_graph_pair_hybrid_layers": True},
        {"cuda_graph_impl": "transformer_engine"},
    ),
    Switch(
        "IGN546", "mtp_distillation", "with mtp_kl_loss_weight above 0",
        lambda c: c.mtp_kl_loss_weight,
        names("mtp_kd_logit_temperature mtp_kd_loss_scale"),
        {"mtp_num_layers": 1, "mtp_kd_logit_temperature": 2.0}, {"mtp_kl_loss_weight": 0.5},
    ),
    Switch(
        "IGN547", "key_pooling", "with dsa_indexer_kpool above 1",
        lambda c: c.dsa_indexer_kpool > 1,
        names("dsa_indexer_kpool_use_quantization dsa_indexer_kpool_always_select_tail"),
        {**MLA, **DSA, "dsa_indexer_kpool_use_quantization": True}, {"dsa_indexer_kpool": 4},
    ),
    Switch(
        "IGN548", "hybrid_layers", "in a hybrid model (is_hybrid_model)",
        lambda c: c.is_hybrid_model,
        names("mamba_kernel_backend gdp_g_clamp_value gdn_conv_pad_alignment"),
        {"mamba_kernel_backend": "cudnn"}, {"is_hybrid_model": True},
    ),
    Switch(
        "IGN549", "dynamic_context_parallelism", "with dynamic_context_parallel",
        lambda c: c.dynamic_context_parallel,
        ("min_dynamic_context_parallel_size",),
        {"min_dynamic_context_parallel_size": 2},
        {
            "dynamic_context_parallel": True, "calculate_per_token_loss": True,
            "max_seqlen_per_dp_cp_rank": 4096,
        },
    ),
    Switch(
        "IGN550", "weight_shards", "where weights are sharded beyond TP",
        lambda c: c.gtp_weight_remat_size > 1,
        ("gtp_remat_nccl_ub",),
        {"gtp_remat_nccl_ub": ["ag"]}, {"tensor_parallel_num_weight_shards": 2},
    ),
)
# fmt: on
