"""Where NeMo-RL keeps each field, below `policy`, `value` or `teacher`."""

from typing import Any

from moeconf.trainers.bridge.providers import JOB_ONLY
from moeconf.trainers.common.keys import Edits

REQUIRED: dict[str, Any] = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": 1,
    "num_layers_in_first_pipeline_stage": None,
    "num_layers_in_last_pipeline_stage": None,
    "sequence_parallel": False,
    "pipeline_dtype": "bfloat16",
    "moe_router_dtype": "fp64",
    "moe_router_load_balancing_type": "none",
    "moe_router_bias_update_rate": 0.0,
    "moe_enable_deepep": False,
    "moe_token_dispatcher_type": "alltoall",
    "moe_shared_expert_overlap": False,
    "moe_permute_fusion": True,
    "apply_rope_fusion": True,
    "bias_activation_fusion": True,
    "gradient_accumulation_fusion": False,
    "use_fused_weighted_squared_relu": False,
}
"""Fields that `megatron_cfg` must hold, each with its value in NeMo-RL's base config."""
OPTIONAL = """
    moe_grouped_gemm moe_flex_dispatcher_backend moe_router_num_groups moe_router_group_topk
    mtp_num_layers mtp_loss_scaling_factor mtp_use_repeated_layer mtp_detach_heads
    transformer_impl cuda_graph_impl cuda_graph_modules cuda_graph_warmup_steps layernorm_epsilon
    inference_moe_token_dispatcher_type inference_grouped_gemm_backend
    moe_pad_experts_for_cuda_graph_inference moe_per_layer_logging
""".split()  # noqa: SIM905
GATED = """
    recompute_granularity recompute_modules fine_grained_activation_offloading offload_modules
    attention_backend inference_cuda_graph_scope moe_hybridep_num_sms
""".split()  # noqa: SIM905
"""Fields that take effect only with a switch, when they are not null, or under another name."""
OWN = """
    enabled env_vars model_overrides empty_unused_memory_level activation_checkpointing
    radio_force_cpe_eval_mode freeze_vision_model freeze_vision_projection freeze_sound_encoder
    freeze_sound_projection freeze_moe_router freeze_config defer_fp32_logits
    force_reconvert_from_hf use_gloo_process_groups hybridep_num_ranks_per_nvlink_domain
    hybridep_use_mnnvl peft optimizer scheduler distributed_data_parallel_config checkpoint fp8_cfg
    use_fused_linear_logprobs fused_linear_logprobs_chunk_size clear_memory_caches_before_refit
    train_iters
""".split()  # noqa: SIM905
MEGATRON_CFG = frozenset([*REQUIRED, *OPTIONAL, *GATED, *OWN])

FP8 = ("fp8", "fp8_recipe", "fp8_param")
OPTIMIZER = """
    optimizer use_distributed_optimizer use_precision_aware_optimizer optimizer_cpu_offload
    optimizer_offload_fraction main_grads_dtype main_params_dtype exp_avg_dtype exp_avg_sq_dtype
""".split()  # noqa: SIM905
DDP = ("overlap_grad_reduce", "overlap_param_gather")
FORCED = {"calculate_per_token_loss": True, "perform_initialization": True}

_KEYS = {
    **{field: f"megatron_cfg.{field}" for field in (*REQUIRED, *OPTIONAL, *GATED)},
    **{field: f"megatron_cfg.fp8_cfg.{field}" for field in FP8},
    **{field: f"megatron_cfg.optimizer.{field}" for field in OPTIMIZER},
    **{field: f"megatron_cfg.distributed_data_parallel_config.{field}" for field in DDP},
    "moe_flex_dispatcher_num_sms": "megatron_cfg.moe_hybridep_num_sms",
    "lora_rank": "megatron_cfg.peft.dim",
    "params_dtype": "precision",
    "seq_length": "max_total_sequence_length",
    "micro_batch_size": "train_micro_batch_size",
    "global_batch_size": "train_global_batch_size",
}
_SWITCHES = {
    "recompute_granularity": "megatron_cfg.activation_checkpointing",
    "fp8": "megatron_cfg.fp8_cfg.enabled",
    "lora_rank": "megatron_cfg.peft.enabled",
}
_NO_KEY = JOB_ONLY | {
    *FORCED,
    "bf16",
    "fp16",
    "recompute_method",
    "recompute_num_layers",
    "megatron_version",
    "ignored_rules",
}


def translate(role: str, field: str, value: Any) -> Edits:
    """The keys that give a field this value. None do where NeMo-RL decides it."""
    if field in ("bf16", "fp16") and value is True:
        field, value = "params_dtype", {"bf16": "bfloat16", "fp16": "float16"}[field]
    if field not in _KEYS:
        return {} if field in _NO_KEY else {f"{role}.megatron_cfg.model_overrides.{field}": value}
    edits = {_KEYS[field]: value}
    if switch := _SWITCHES.get(field):
        edits = {switch: False} if value is None else {switch: True} | edits
    return {f"{role}.{key}": entry for key, entry in edits.items()}
