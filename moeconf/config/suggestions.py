"""Guess what a misspelt key or choice was meant to be."""

import re
from collections.abc import Iterable

_OTHER_NAMES = {
    # Choices.
    "alltoall": "a2a all2all alltoall_seq",
    "allgather": "ag",
    "flex": "deepep hybridep",
    "bfloat16": "bf16",
    "float16": "fp16 half",
    "float32": "fp32 float",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64 double",
    "silu": "swish",
    "squared_relu": "relu2",
    "hybrid": "e5m2",
    "RMSNorm": "rms",
    "LayerNorm": "ln",
    "transformer_engine": "te",
    "attn": "attention",
    "core_attn": "attn attention",
    # Fields, as Megatron's flags, transformers, vLLM and DeepSpeed call them.
    "tensor_model_parallel_size": "tp tp_size tensor_parallel_size tensor_parallel autotp_size "
    "mp_size model_parallel_size",
    "pipeline_model_parallel_size": "pp pp_size pipeline_parallel_size pipeline_parallel stages "
    "num_stages pipe_parallel_size",
    "virtual_pipeline_model_parallel_size": "vpp vpp_size num_virtual_stages_per_pipeline_rank "
    "num_layers_per_virtual_pipeline_stage",
    "context_parallel_size": "cp cp_size sequence_parallel_size",
    "expert_model_parallel_size": "ep ep_size expert_parallel_size enable_expert_parallel "
    "moe_expert_parallel_size ep_world_size",
    "expert_tensor_parallel_size": "etp etp_size enable_expert_tensor_parallelism",
    "sequence_parallel": "sp",
    "num_layers": "num_hidden_layers n_layer n_layers layers",
    "hidden_size": "d_model n_embd dim",
    "num_attention_heads": "num_heads n_head n_heads",
    "num_query_groups": "num_key_value_heads num_kv_heads n_kv_heads group_query_attention",
    "kv_channels": "head_dim head_size",
    "ffn_hidden_size": "intermediate_size d_ff n_inner",
    "activation_func": "hidden_act activation squared_relu quick_geglu",
    "gated_linear_unit": "swiglu",
    "activation_func_clamp_value": "swiglu_limit",
    "layernorm_epsilon": "norm_epsilon rms_norm_eps layer_norm_eps norm_eps",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "add_bias_linear": "disable_bias_linear mlp_bias",
    "add_qkv_bias": "attention_bias qkv_bias",
    "qk_layernorm": "use_qk_norm qk_norm",
    "window_size": "sliding_window",
    "init_method_std": "initializer_range",
    "perform_initialization": "no_initialization",
    "params_dtype": "dtype torch_dtype",
    "fp8": "fp8_format",
    "fp4": "fp4_format",
    "fp8_param": "fp8_param_gather",
    "fp4_param": "fp4_param_gather",
    "share_embeddings_and_output_weights": "tie_word_embeddings",
    "seq_length": "seq_len max_model_len max_position_embeddings max_seq_len",
    "micro_batch_size": "mbs train_micro_batch_size_per_gpu per_device_train_batch_size",
    "global_batch_size": "gbs train_batch_size",
    "recompute_granularity": "recompute_activations gradient_checkpointing "
    "activation_checkpointing checkpoint_activations",
    "distribute_saved_activations": "partition_activations",
    "cpu_offloading": "cpu_checkpointing",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "overlap_p2p_comm": "no_overlap_p2p_communication",
    "apply_rope_fusion": "no_rope_fusion",
    "bias_activation_fusion": "no_bias_gelu_fusion no_bias_swiglu_fusion",
    "mtp_num_layers": "num_nextn_predict_layers",
    "num_moe_experts": "num_experts num_local_experts n_routed_experts n_experts experts",
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_layer_freq": "first_k_dense_replace decoder_sparse_step mlp_only_layers expert_interval",
    "moe_shared_expert_intermediate_size": "n_shared_experts num_shared_experts",
    "moe_router_topk": "num_experts_per_tok experts_per_token top_k k moe_topk",
    "moe_router_num_groups": "n_group num_expert_group",
    "moe_router_group_topk": "topk_group",
    "moe_router_score_function": "scoring_func",
    "moe_router_topk_scaling_factor": "routed_scaling_factor",
    "moe_router_pre_softmax": "norm_topk_prob renormalize",
    "moe_aux_loss_coeff": "router_aux_loss_coef aux_loss_alpha moe_loss_coeff",
    "moe_z_loss_coeff": "router_z_loss_coef",
    "moe_input_jitter_eps": "router_jitter_noise noisy_gate_policy",
    "moe_expert_capacity_factor": "capacity_factor moe_train_capacity_factor drop_tokens",
    "moe_token_dispatcher_type": "dispatcher moe_dispatcher token_dispatcher",
    "moe_flex_dispatcher_backend": "all2all_backend",
    "moe_grouped_gemm": "grouped_gemm",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "rotary_base": "rope_theta",
    "rotary_percent": "partial_rotary_factor",
    "rotary_scaling_factor": "rope_scaling",
}
GATED_ACTIVATIONS = {
    "swiglu": "silu",
    "geglu": "gelu",
    "reglu": "relu",
    "quick_geglu": "quick_gelu",
}
"""Names for an activation together with `gated_linear_unit`."""


def known_as(word: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `word` is another spelling or another project's name of, if any."""
    return _by_letters(known).get(_letters(word[:200]))


def suggest(word: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `word` most likely stands for, if any."""
    by_letters, letters = _by_letters(known), _letters(word[:200])
    if letters in by_letters:
        return by_letters[letters]

    import difflib

    close = difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.78)
    return by_letters[close[0]] if close else None


def _by_letters(known: Iterable[str]) -> dict[str, str]:
    by_letters = {_letters(name): name for name in known}
    for name in list(by_letters.values()):
        for other in _OTHER_NAMES.get(name, "").split():
            by_letters.setdefault(_letters(other), name)
    return by_letters


def _letters(word: str) -> str:
    return re.sub(r"[^a-z0-9+]", "", word.lower().removeprefix("torch."))


PACKAGES = """
    megatron_core transformer_engine torch triton packaging tilelang flash_attn flash_mla flashinfer
    nvidia_cudnn_frontend deep_ep deep_gemm liger_kernel
""".split()  # noqa: SIM905
"""Those whose versions rules ask about."""
_SHORT_FOR = {
    "te": "transformer_engine",
    "megatron": "megatron_core",
    "megatronlm": "megatron_core",
    "mcore": "megatron_core",
    "pytorch": "torch",
}


def misspelt_package(package: str) -> str | None:
    """The package that was probably meant. One such as torchvision is a package of its own."""
    letters = package.lower().replace("-", "").replace("_", "")
    known = {name.replace("_", ""): name for name in PACKAGES}
    if letters == "transformers" or letters.startswith(tuple(known)):
        return None
    from difflib import get_close_matches

    close = get_close_matches(letters, known, 1, 0.8)
    return _SHORT_FOR.get(letters) or (known[close[0]] if close else None)
