"""What each model family implies, and what transformers takes for keys that a file lacks."""

from typing import Any, Literal, NamedTuple


class Family(NamedTuple):
    defaults: dict[str, Any]
    """For absent keys, where they differ from `COMMON_DEFAULTS`."""
    fields: dict[str, Any]
    """What the family's modelling code does, whatever the file says."""
    experts: Literal["mixtral", "qwen", "deepseek"] | None = None
    """Whose keys describe the experts."""
    latent_attention: bool = False
    linear_attention: bool = False
    windows: (
        Literal["all", "all_if_on", "late_if_on", "alternate", "early_alternate_if_on"] | None
    ) = None
    """The layers with a sliding window, where the file has no `layer_types`."""


COMMON_DEFAULTS: dict[str, Any] = {
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 1.0,
}
COMMON_FIELDS: dict[str, Any] = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
}

_QK_NORM = {"qk_layernorm": True}
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_EXPERTS = {
    "router_aux_loss_coef": 0.001,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_QWEN_HYBRID = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN_HYBRID_EXPERTS = (
    _QWEN_HYBRID
    | _QWEN_EXPERTS
    | {
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    }
)
_QWEN_HYBRID_FIELDS = _QK_NORM | {
    "layernorm_zero_centered_gamma": True,
    "attention_output_gate": True,
    "experimental_attention_variant": "gdn",
}
_LATENT = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_SIGMOID_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
_FP32_ROUTER = {"moe_router_dtype": "fp32"}
_DEEPSEEK_V3 = Family(
    _LATENT
    | _SIGMOID_ROUTER
    | {
        "num_key_value_heads": None,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "num_nextn_predict_layers": 1,
        "aux_loss_alpha": 0.0001,  # the file has no key for it; the model was trained with this
    },
    _QK_NORM | _FP32_ROUTER,
    "deepseek",
    latent_attention=True,
)

FAMILIES = {
    "llama": Family({"mlp_bias": False}, {}),
    "qwen2": Family(
        _QWEN_WINDOW | {"num_key_value_heads": 32}, {"add_qkv_bias": True}, windows="late_if_on"
    ),
    "qwen3": Family(
        _QWEN_WINDOW | {"num_key_value_heads": 32, "head_dim": 128}, _QK_NORM, windows="late_if_on"
    ),
    "qwen3_5": Family(
        _QWEN_HYBRID | {"num_key_value_heads": 4}, _QWEN_HYBRID_FIELDS, linear_attention=True
    ),
    "mixtral": Family(
        {
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "router_aux_loss_coef": 0.001,
            "router_jitter_noise": 0.0,
            "rope_theta": 1e6,
        },
        {},
        "mixtral",
        windows="all",
    ),
    "gpt_oss": Family(
        {
            "num_key_value_heads": 8,
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "sliding_window": 128,
            "router_aux_loss_coef": 0.001,
            "swiglu_limit": 7.0,
            "rope_theta": 150000.0,
            "rope_parameters": {"rope_type": "yarn", "factor": 32.0},
        },
        {
            "activation_func": "quick_gelu",
            "glu_linear_offset": 1.0,
            "add_bias_linear": True,
            "softmax_type": "learnable",
        },
        "mixtral",
        windows="alternate",
    ),
    "olmoe": Family(
        {
            "rms_norm_eps": 1e-5,
            "router_aux_loss_coef": 0.01,
            "norm_topk_prob": False,
            "clip_qkv": None,
        },
        _QK_NORM,
        "mixtral",
    ),
    "qwen2_moe": Family(
        _QWEN_WINDOW
        | _QWEN_EXPERTS
        | {"num_key_value_heads": 16, "shared_expert_intermediate_size": 5632, "qkv_bias": True},
        {},
        "qwen",
        windows="early_alternate_if_on",
    ),
    "qwen3_moe": Family(
        _QWEN_WINDOW | _QWEN_EXPERTS | {"num_key_value_heads": 4},
        _QK_NORM,
        "qwen",
        windows="all_if_on",
    ),
    "qwen3_next": Family(_QWEN_HYBRID_EXPERTS, _QWEN_HYBRID_FIELDS, "qwen", linear_attention=True),
    "qwen3_5_moe": Family(
        _QWEN_HYBRID_EXPERTS,
        _QWEN_HYBRID_FIELDS | {"moe_router_pre_softmax": False, "moe_layer_freq": 1},
        "qwen",
        linear_attention=True,
    ),
    "deepseek_v2": Family(
        _LATENT
        | {
            "scoring_func": "softmax",
            "topk_method": "greedy",
            "n_shared_experts": 2,
            "routed_scaling_factor": 1.0,
            "n_group": None,
            "topk_group": None,
            "first_k_dense_replace": 0,
            "aux_loss_alpha": 0.001,
            "mlp_bias": False,
        },
        _QK_NORM | _FP32_ROUTER,
        "deepseek",
        latent_attention=True,
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe": Family(
        _SIGMOID_ROUTER
        | {
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "n_shared_experts": 1,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "use_qk_norm": False,
            "partial_rotary_factor": 0.5,
            "num_nextn_predict_layers": 1,
        },
        _FP32_ROUTER,
        "deepseek",
    ),
}
