"""Where NeMo-RL keeps each field, below `policy`, `value` or `teacher`."""

from typing import Any

from moeconf.trainers.bridge.providers import JOB_ONLY
from moeconf.trainers.common.keys import Edits

COPIED = """
    tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
    expert_model_parallel_size expert_tensor_parallel_size num_layers_in_first_pipeline_stage
    num_layers_in_last_pipeline_stage sequence_parallel pipeline_dtype moe_router_dtype
    moe_router_load_balancing_type moe_router_bias_update_rate moe_enable_deepep
    moe_token_dispatcher_type moe_shared_expert_overlap moe_permute_fusion apply_rope_fusion
    bias_activation_fusion gradient_accumulation_fusion use_fused_weighted_squared_relu
    moe_grouped_gemm moe_flex_dispatcher_backend moe_router_num_groups moe_router_group_topk
    mtp_num_layers mtp_loss_scaling_factor mtp_use_repeated_layer mtp_detach_heads
    transformer_impl cuda_graph_impl cuda_graph_modules cuda_graph_warmup_steps layernorm_epsilon
    inference_moe_token_dispatcher_type inference_grouped_gemm_backend
    moe_pad_experts_for_cuda_graph_inference moe_per_layer_logging
""".split()  # noqa: SIM905
"""Fields that take the value of the key with their name in `megatron_cfg`."""
GATED = """
    recompute_granularity recompute_modules fine_grained_activation_offloading offload_modules
    attention_backend inference_cuda_graph_scope moe_hybridep_num_sms
""".split()  # noqa: SIM905
"""Fields that take effect only with a switch, when they are not null, or under another name."""
FP8 = ("fp8", "fp8_recipe", "fp8_param")
OPTIMIZER = """
    optimizer use_distributed_optimizer use_precision_aware_optimizer optimizer_cpu_offload
    optimizer_offload_fraction main_grads_dtype main_params_dtype exp_avg_dtype exp_avg_sq_dtype
""".split()  # noqa: SIM905
DDP = ("overlap_grad_reduce", "overlap_param_gather")
FORCED = {"calculate_per_token_loss": True, "perform_initialization": True}

KEY_OF_FIELD = {
    **{field: f"megatron_cfg.{field}" for field in (*COPIED, *GATED)},
    **{field: f"megatron_cfg.fp8_cfg.{field}" for field in FP8},
    **{field: f"megatron_cfg.optimizer.{field}" for field in OPTIMIZER},
    **{field: f"megatron_cfg.distributed_data_parallel_config.{field}" for field in DDP},
    "moe_flex_dispatcher_num_sms": "megatron_cfg.moe_hybridep_num_sms",
    "lora_rank": "megatron_cfg.peft.dim",
    "lora_dropout": "megatron_cfg.peft.dropout",
    "params_dtype": "precision",
    "seq_length": "max_total_sequence_length",
    "micro_batch_size": "train_micro_batch_size",
    "global_batch_size": "train_global_batch_size",
}
SWITCH_OF_FIELD = {
    "recompute_granularity": "megatron_cfg.activation_checkpointing",
    "fp8": "megatron_cfg.fp8_cfg.enabled",
    "lora_rank": "megatron_cfg.peft.enabled",
}
_DTYPE_OF_FLAG = {"bf16": "bfloat16", "fp16": "float16"}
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
    if field in _DTYPE_OF_FLAG and value is True:
        field, value = "params_dtype", _DTYPE_OF_FLAG[field]
    if field in KEY_OF_FIELD:
        edits = {f"{role}.{KEY_OF_FIELD[field]}": value}
    elif field in _NO_KEY:
        return {}
    else:
        return {f"{role}.megatron_cfg.model_overrides.{field}": value}
    if field not in SWITCH_OF_FIELD:
        return edits
    switch = f"{role}.{SWITCH_OF_FIELD[field]}"
    return {switch: False} if value is None else {switch: True} | edits
