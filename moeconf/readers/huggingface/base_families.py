"""The families that others are built on, and the fields that several of them set."""

from moeconf.readers.huggingface import attention, experts, mixers, rotary
from moeconf.readers.huggingface.family import ModelFamily

DECODER = ModelFamily(
    fields={
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
    }
).having(
    num_key_value_heads=None,
    head_dim=None,
    hidden_act="silu",
    initializer_range=0.02,
    rms_norm_eps=1e-6,
    attention_dropout=0.0,
    attention_bias=False,
    tie_word_embeddings=False,
    rope_theta=10000.0,
    partial_rotary_factor=1.0,
)
PLAIN = DECODER.having(rotary.ordinary)

QK_NORM = {"qk_layernorm": True}
PAIRED_CHANNELS = {"rotary_interleaved": True}
FP32_ROUTER = {"moe_router_dtype": "fp32"}
UNTRAINED_MTP = {"mtp_num_layers": None}
"""For families whose MTP layers the trainers leave out."""
BIAS_ON_QKV_ALONE = {"qkv_bias": "attention_bias"}
_LOCAL_EXPERTS = {"num_experts": "num_local_experts num_experts"}
_ONE_WIDTH = _LOCAL_EXPERTS | {"moe_intermediate_size": "intermediate_size"}
_ROUTED_EXPERTS = {"num_experts": "n_routed_experts num_local_experts num_experts"}
SHORT_NAMES = {
    "num_experts": "num_experts num_local_experts",
    "n_shared_experts": "num_shared_experts",
}
_INTERLEAVED_MROPE = "multimodal RoPE whose axes take turns by channel"

QWEN = PLAIN.having(
    attention.late_windows,
    num_key_value_heads=32,
    use_sliding_window=False,
    sliding_window=4096,
    max_window_layers=28,
)
QWEN2 = QWEN.having(fields={"add_qkv_bias": True})
QWEN3_5 = PLAIN.having(
    mixers.gated_delta_net,
    fields=QK_NORM
    | {
        "layernorm_zero_centered_gamma": True,
        "attention_output_gate": True,
        "experimental_attention_variant": "gdn",
    },
    num_key_value_heads=4,
    head_dim=256,
    partial_rotary_factor=0.25,
    full_attention_interval=4,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
)


def _with_qwen_experts(family: ModelFamily) -> ModelFamily:
    return family.having(
        experts.sizes,
        experts.softmax_router,
        experts.every_nth_layer,
        router_aux_loss_coef=0.001,
        norm_topk_prob=False,
        decoder_sparse_step=1,
        mlp_only_layers=None,
    )


def with_qwen3_vision(family: ModelFamily) -> ModelFamily:
    return family.having(
        rotary.multimodal,
        fields=QK_NORM,
        inexpressible=_INTERLEAVED_MROPE,
        rope_theta=5e5,
        mrope_section=[24, 20, 20],
    )


QWEN_MOE = _with_qwen_experts(PLAIN).having(
    use_sliding_window=False, sliding_window=4096, max_window_layers=28
)
QWEN3_NEXT = _with_qwen_experts(QWEN3_5).having(
    experts.gated_shared_expert,
    intermediate_size=None,  # every layer may have experts
    num_key_value_heads=2,
    shared_expert_intermediate_size=512,
    norm_topk_prob=True,
)
MIXTRAL_EXPERTS = PLAIN.having(
    experts.sizes,
    experts.softmax_router,
    spellings=_ONE_WIDTH,
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
    router_aux_loss_coef=0.001,
)


def with_deepseek_router(family: ModelFamily) -> ModelFamily:
    return family.having(
        experts.sizes,
        experts.scaled_router,
        experts.shared_experts,
        fields=FP32_ROUTER,
        spellings=_ROUTED_EXPERTS,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        norm_topk_prob=True,
        routed_scaling_factor=1.0,
        n_group=1,
        topk_group=1,
        n_shared_experts=1,
    )


SIGMOID_MOE = with_deepseek_router(PLAIN).having(
    experts.dense_layers_first, first_k_dense_replace=1, num_key_value_heads=8, rms_norm_eps=1e-5
)
UNGROUPED_MOE = SIGMOID_MOE.having(
    fields=QK_NORM | {"moe_router_pre_softmax": False}, head_dim=128, n_group=None, topk_group=None
)
MINIMAX = UNGROUPED_MOE.having(
    spellings=_ONE_WIDTH,
    first_k_dense_replace=0,
    rms_norm_eps=1e-6,
    rope_theta=5e6,
    rotary_dim=None,
    router_aux_loss_coef=0.001,
)
LATENT_MOE = with_deepseek_router(DECODER).having(
    attention.latent,
    rotary.latent,
    experts.dense_layers_first,
    fields=QK_NORM | {"multi_latent_attention": True},
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
)
DEEPSEEK_V3 = LATENT_MOE.having(
    routed_scaling_factor=2.5,
    n_group=8,
    topk_group=4,
    first_k_dense_replace=3,
    num_nextn_predict_layers=1,
    aux_loss_alpha=0.0001,  # the file has no key for it; the model was trained with this
)
UNSTRETCHED = {"rotary_scaling_factor": 1.0}
GLM_LATENT = LATENT_MOE.having(
    fields=UNSTRETCHED,
    rms_norm_eps=1e-5,
    qk_nope_head_dim=192,
    v_head_dim=256,
    mlp_layer_types=None,
)
GLM4_MOE = SIGMOID_MOE.having(
    spellings=BIAS_ON_QKV_ALONE, qkv_bias=False, use_qk_norm=False, partial_rotary_factor=0.5
)
MIXED_ATTENTION = with_deepseek_router(DECODER).having(
    rotary.of_full_attention, experts.dense_layers_first, rms_norm_eps=1e-5, mlp_layer_types=None
)
STEP3 = MIXED_ATTENTION.having(
    attention.listed_windows,
    fields=QK_NORM | {"layernorm_zero_centered_gamma": True, "moe_router_pre_softmax": False},
    spellings={
        "num_key_value_heads": "num_key_value_heads num_attention_groups",
        "num_experts": "n_routed_experts moe_num_experts",
        "num_experts_per_tok": "num_experts_per_tok moe_top_k",
        "shared_intermediate_size": "share_expert_dim share_expert_dims",
        "routed_scaling_factor": "moe_router_scaling_factor",
        "partial_rotary_factor": "partial_rotary_factors",
    },
    inexpressible="a gate for each head, or heads, RoPE and clamps that differ by layer",
    num_key_value_heads=8,
    head_dim=128,
    sliding_window=None,
    shared_intermediate_size=1280,
    first_k_dense_replace=3,
    moe_layers_enum=None,
)
ERNIE = PLAIN.having(
    fields=PAIRED_CHANNELS | UNTRAINED_MTP,
    spellings={"attention_bias": "use_bias", "mlp_bias": "use_bias"},
    mlp_bias=False,
    rms_norm_eps=1e-5,
    rope_theta=5e5,
    tie_word_embeddings=True,
)
