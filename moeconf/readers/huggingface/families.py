"""The model families, each declared by how it differs from its nearest bases."""

from moeconf.readers.huggingface import attention, experts, mixers, rotary
from moeconf.readers.huggingface import base_families as bases

FAMILIES = {
    "llama": bases.PLAIN.having(mlp_bias=False),
    "mistral": bases.PLAIN.having(
        attention.all_windows, num_key_value_heads=8, sliding_window=4096
    ),
    "qwen2": bases.QWEN2,
    "mimo": bases.QWEN2,
    "qwen2_5_vl": bases.QWEN2.having(
        rotary.multimodal,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        max_window_layers=80,
        mrope_section=[16, 24, 24],
    ),
    "qwen2_5_omni": bases.QWEN2.having(
        rotary.multimodal,
        num_key_value_heads=4,
        rope_theta=1e6,
        sliding_window=32768,
        mrope_section=[16, 24, 24],
    ),
    "qwen3": bases.QWEN.having(fields=bases.QK_NORM, head_dim=128),
    "qwen3_vl": bases.with_qwen3_vision(bases.PLAIN).having(num_key_value_heads=32, head_dim=128),
    "qwen3_5": bases.QWEN3_5,
    "ernie4_5": bases.ERNIE.having(num_key_value_heads=2, head_dim=128),
    "glm4": bases.PLAIN.having(
        fields=bases.PAIRED_CHANNELS,
        spellings=bases.BIAS_ON_QKV_ALONE,
        inexpressible="a second norm after each attention and each MLP",
        qkv_bias=True,
        num_key_value_heads=2,
        head_dim=128,
        rms_norm_eps=1.5625e-7,
        partial_rotary_factor=0.5,
    ),
    "mixtral": bases.MIXTRAL_EXPERTS.having(
        attention.all_windows, sliding_window=None, router_jitter_noise=0.0, rope_theta=1e6
    ),
    "gpt_oss": bases.MIXTRAL_EXPERTS.having(
        attention.alternate_windows,
        fields={
            "activation_func": "quick_gelu",
            "glu_linear_offset": 1.0,
            "add_bias_linear": True,
            "softmax_type": "learnable",
        },
        head_dim=64,
        attention_bias=True,
        sliding_window=128,
        swiglu_limit=7.0,
        rope_theta=150000.0,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    ),
    "olmoe": bases.MIXTRAL_EXPERTS.having(
        attention.olmoe_norms,
        fields=bases.QK_NORM,
        num_key_value_heads=None,
        router_aux_loss_coef=0.01,
        norm_topk_prob=False,
        clip_qkv=None,
    ),
    "qwen2_moe": bases.QWEN_MOE.having(
        experts.gated_shared_expert,
        attention.early_alternate_windows,
        num_key_value_heads=16,
        shared_expert_intermediate_size=5632,
        qkv_bias=True,
    ),
    "qwen3_moe": bases.QWEN_MOE.having(
        attention.all_windows, fields=bases.QK_NORM, num_key_value_heads=4
    ),
    "qwen3_vl_moe": bases.with_qwen3_vision(bases.QWEN_MOE).having(
        fields={"moe_router_pre_softmax": False}, num_key_value_heads=16
    ),
    "qwen3_omni_moe": bases.with_qwen3_vision(bases.QWEN_MOE).having(
        num_key_value_heads=4, norm_topk_prob=True, rope_theta=1e6
    ),
    "qwen3_next": bases.QWEN3_NEXT,
    "qwen3_5_moe": bases.QWEN3_NEXT.having(
        fields={"moe_router_pre_softmax": False, "moe_layer_freq": 1}
    ),
    "deepseek_v2": bases.LATENT_MOE.having(
        scoring_func="softmax",
        topk_method="greedy",
        n_shared_experts=2,
        n_group=None,
        topk_group=None,
        first_k_dense_replace=0,
        aux_loss_alpha=0.001,
        mlp_bias=False,
    ),
    "deepseek_v3": bases.DEEPSEEK_V3,
    "kimi_k2": bases.DEEPSEEK_V3,
    "kimi_k25": bases.DEEPSEEK_V3,
    "kimi_vl": bases.DEEPSEEK_V3,
    "deepseek_v32": bases.DEEPSEEK_V3.having(
        mixers.sparse,
        fields=bases.UNSTRETCHED,
        index_n_heads=64,
        mlp_layer_types=None,
        num_nextn_predict_layers=0,
    ),
    "deepseek_v4": bases.with_deepseek_router(bases.DECODER).having(
        mixers.compressed,
        rotary.compressed,
        fields=bases.QK_NORM
        | bases.UNSTRETCHED
        | {
            "multi_latent_attention": True,
            "experimental_attention_variant": "dsv4_hybrid",
            "enable_mhc_connections": True,
            "num_query_groups": None,
            "moe_router_pre_softmax": False,
        },
        spellings={"intermediate_size": "moe_intermediate_size"},
        scoring_func="sqrtsoftplus",
        routed_scaling_factor=1.5,
        n_group=None,
        topk_group=None,
        swiglu_limit=10.0,
        head_dim=512,
        partial_rotary_factor=0.125,
        index_n_heads=64,
        index_topk=512,
        num_nextn_predict_layers=1,
    ),
    "glm4_moe": bases.GLM4_MOE.having(num_nextn_predict_layers=1),
    "glm4v_moe": bases.GLM4_MOE.having(
        rotary.multimodal, fields=bases.UNTRAINED_MTP, qkv_bias=True, mrope_section=[8, 12, 12]
    ),
    "glm4_moe_lite": bases.GLM_LATENT.having(
        q_lora_rank=768, routed_scaling_factor=1.8, first_k_dense_replace=1
    ),
    "glm_moe_dsa": bases.GLM_LATENT.having(
        mixers.sparse,
        mixers.shared_indexers,
        fields=bases.UNTRAINED_MTP,
        q_lora_rank=2048,
        routed_scaling_factor=2.5,
        first_k_dense_replace=3,
        index_n_heads=32,
    ),
    "dots1": bases.SIGMOID_MOE.having(
        attention.late_windows,
        fields=bases.QK_NORM,
        num_key_value_heads=32,
        rms_norm_eps=1e-6,
        norm_topk_prob=False,
        n_shared_experts=None,
        first_k_dense_replace=0,
        sliding_window=4096,
        max_window_layers=62,
    ),
    "exaone_moe": bases.SIGMOID_MOE.having(
        attention.periodic_windows,
        rotary.only_in_windows,
        fields=bases.QK_NORM,
        spellings=bases.SHORT_NAMES,
        num_key_value_heads=32,
        routed_scaling_factor=2.5,
        mlp_layer_types=None,
        sliding_window=4096,
    ),
    "hy_v3": bases.UNGROUPED_MOE.having(
        spellings=bases.SHORT_NAMES | {"routed_scaling_factor": "router_scaling_factor"},
        routed_scaling_factor=2.826,
        mlp_layer_types=None,
        mlp_bias=False,
        initializer_range=0.006,
        rope_theta=11158840.0,
    ),
    "minimax_m2": bases.MINIMAX.having(
        inexpressible="one norm over the queries of all heads, and one over their keys",
        n_shared_experts=None,
    ),
    "minimax_m3_vl": bases.MINIMAX.having(
        mixers.block_sparse,
        fields=bases.UNTRAINED_MTP
        | {
            "activation_func": "quick_gelu",
            "glu_linear_offset": 1.0,
            "layernorm_zero_centered_gamma": True,
        },
        spellings={"intermediate_size": "dense_intermediate_size"},
        num_key_value_heads=4,
        rotary_dim=64,
        routed_scaling_factor=2.0,
        shared_intermediate_size=3072,
        swiglu_limit=7.0,
        mlp_layer_types=None,
    ),
    "mimo_v2_flash": bases.MIXED_ATTENTION.having(
        attention.mimo_windows,
        fields={"softmax_type": "learnable"},
        spellings={"rms_norm_eps": "rms_norm_eps layernorm_epsilon"},
        inexpressible="narrower, scaled values, or key heads, RoPE and sinks that differ by layer",
        num_key_value_heads=4,
        head_dim=192,
        rope_theta=5e6,
        partial_rotary_factor=0.334,
        sliding_window=128,
        hybrid_layer_pattern=None,
        n_shared_experts=None,
        first_k_dense_replace=1,
    ),
    "step3p5": bases.STEP3,
    "step3p7": bases.STEP3,
    "ernie4_5_moe": bases.ERNIE.having(
        experts.sizes,
        experts.softmax_router,
        experts.shared_experts,
        experts.range_of_layers,
        fields=bases.FP32_ROUTER,
        spellings={
            "num_experts": "moe_num_experts num_experts",
            "num_experts_per_tok": "moe_k num_experts_per_tok",
            "n_shared_experts": "moe_num_shared_experts",
        },
        inexpressible="a balancing bias on softmax scores",
        num_key_value_heads=4,
        n_shared_experts=2,
        router_aux_loss_coef=0.001,
    ),
    "llama4": bases.MIXTRAL_EXPERTS.having(
        experts.shared_experts,
        experts.listed_layers,
        attention.llama4_layers,
        fields=bases.PAIRED_CHANNELS
        | {"moe_router_score_function": "sigmoid", "moe_apply_probs_on_input": True},
        spellings={"intermediate_size": "intermediate_size_mlp"},
        head_dim=128,
        rope_theta=5e5,
        n_shared_experts=1,
    ),
    "nemotron_h": bases.with_deepseek_router(bases.DECODER.having(mixers.mamba_stack)).having(
        fields={"gated_linear_unit": False, "position_embedding_type": "none"},
        spellings={
            "hidden_act": "mlp_hidden_act",
            "rms_norm_eps": "layer_norm_epsilon",
            "head_dim": "head_dim attention_head_dim",
            "shared_intermediate_size": "moe_shared_expert_intermediate_size",
        },
        num_hidden_layers=None,  # the pattern counts them
        hidden_act="relu2",
        rms_norm_eps=1e-5,
        num_key_value_heads=8,
        head_dim=128,
        mlp_bias=False,
        shared_intermediate_size=7688,
        moe_latent_size=None,
    ),
}

WRAPPERS = {
    "internvl": "text_config",
    "internvl_chat": "llm_config",
    "NemotronH_Nano_Omni_Reasoning_V3": "llm_config",
    "NemotronH_Super_Omni_Reasoning_V3": "llm_config",
}
"""Model types that put encoders before a model of another family, with the key that holds it."""
