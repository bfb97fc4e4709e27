"""The options of ms-swift's `MegatronArguments` that bear on a check. Others are passed over."""

from typing import Any, Literal

FIELD_DEFAULTS: dict[str, Any] = {
    "micro_batch_size": 1,
    "global_batch_size": 16,
    "recompute_granularity": "selective",
    "recompute_method": None,
    "recompute_num_layers": None,
    "recompute_modules": ["core_attn"],
    "masked_softmax_fusion": True,
    "bias_dropout_fusion": True,
    "bias_activation_fusion": True,
    "apply_rope_fusion": False,
    "gradient_accumulation_fusion": True,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "native",
    "calculate_per_token_loss": None,
    "attention_backend": "flash",
    "attention_softmax_in_fp32": True,
    "apply_query_key_layer_scaling": None,
    "perform_initialization": False,
    "use_cpu_initialization": False,
    "optimizer": "adam",
    "optimizer_cpu_offload": False,
    "optimizer_offload_fraction": 1.0,
    "use_precision_aware_optimizer": False,
    "main_grads_dtype": "fp32",
    "main_params_dtype": "fp32",
    "exp_avg_dtype": "fp32",
    "exp_avg_sq_dtype": "fp32",
    "use_distributed_optimizer": True,
    "use_megatron_fsdp": False,
    "data_parallel_sharding_strategy": "optim_grads_params",
    "overlap_grad_reduce": False,
    "overlap_param_gather": False,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "microbatch_group_size_per_vp_stage": None,
    "pipeline_model_parallel_layout": None,
    "num_layers_in_first_pipeline_stage": None,
    "num_layers_in_last_pipeline_stage": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
    "overlap_p2p_comm": True,
    "batch_p2p_comm": None,
    "sequence_parallel": False,
    "tp_comm_overlap": False,
    "cp_comm_type": "p2p",
    "sequence_packing_scheduler": None,
    "bf16": None,
    "fp16": None,
    "fp8": None,
    "fp8_recipe": "delayed",
    "fp8_param": False,
    "fp8_amax_history_len": 1024,
    "fp8_amax_compute_algo": "max",
    "fp4": None,
    "fp4_recipe": "nvfp4",
    "fp4_param": False,
    "moe_router_load_balancing_type": None,
    "moe_router_dtype": "fp32",
    "moe_token_dispatcher_type": "alltoall",
    "moe_enable_deepep": False,
    "moe_grouped_gemm": True,
    "moe_permute_fusion": False,
    "moe_aux_loss_coeff": 0.0,
    "moe_z_loss_coeff": None,
    "moe_shared_expert_overlap": False,
    "moe_layer_recompute": False,
    "moe_expert_capacity_factor": None,
    "moe_pad_expert_input_to_capacity": False,
    "moe_token_drop_policy": "probs",
    "mtp_num_layers": None,
    "mtp_loss_scaling_factor": 0.1,
    "dsa_indexer_loss_coeff": 0.0,
    "dsa_indexer_use_sparse_loss": False,
    "csa_dense_mode": False,
    "use_fused_mhc": False,
    "mhc_recompute_layer_num": None,
    "lora_rank": 8,
}
"""The fields that have an option, with its default."""

OPTION_OF = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "fp8": "fp8_format",
    "fp4": "fp4_format",
    "fp8_param": "fp8_param_gather",
    "fp4_param": "fp4_param_gather",
}
"""Where that option has another name."""

OWN: dict[str, tuple[Any, Any]] = {
    "model": (str, None),
    "mcore_model": (str, None),
    "mcore_adapter": (str, None),
    "adapters": (list[str], None),
    "teacher_model": (str, None),
    "torch_dtype": (str, None),
    "max_length": (int, None),
    "packing": (bool, False),
    "packing_length": (int, None),
    "padding_free": (bool, True),
    "group_by_length": (bool, False),
    "tuner_type": (Literal["full", "lora", "lora_llm"], "full"),
    "freeze_llm": (bool, False),
    "freeze_parameters": (list[str], None),
    "freeze_parameters_regex": (str, None),
    "freeze_parameters_ratio": (float, 0.0),
    "task_type": (Literal["causal_lm", "seq_cls", "embedding", "generative_reranker"], "causal_lm"),
    "rlhf_type": (Literal["dpo", "kto", "grpo", "gkd", "rm"], None),
    "num_generations": (int, 8),
    "generation_batch_size": (int, None),
    "steps_per_generation": (int, None),
    "router_replay_mode": (Literal["disabled", "R2", "R3"], "disabled"),
    "mtp_shared_weights": (bool, False),
    "accumulate_allreduce_grads_in_fp32": (bool, False),
    "bridge_backend": (Literal["mcore-bridge", "megatron-bridge"], "mcore-bridge"),
    "megatron_extra_kwargs": (str, None),
    "ignore_args_error": (bool, False),
}
"""The options that are no fields but decide some, with their type and default."""

FIELD_OF = {OPTION_OF.get(field, field): field for field in FIELD_DEFAULTS}
OPTIONS = FIELD_OF.keys() | OWN.keys()

LISTS = (
    "recompute_modules",
    "cp_comm_type",
    "moe_aux_loss_coeff",
    "moe_router_load_balancing_type",
)

LOOKALIKES = frozenset(["sequence_parallel_size", "offload_model", "te_rng_tracker"])
"""Options that are passed over, although each is nearly one of the above or a field."""

OF_VERSION_3 = frozenset(
    """
    train_type load save max_epochs save_interval eval_interval log_interval num_workers
    load_safetensors
    """.split()  # noqa: SIM905
)
"""Options that ms-swift 4 dropped. Before that, it took most of Megatron's arguments."""

MEGATRON_ONLY = FIELD_OF.keys() - {"bf16", "fp16", "lora_rank"} | {
    "mcore_model",
    "megatron_extra_kwargs",
    "train_iters",
    "lr",
}
"""Options that `swift sft`, which trains with transformers, does not have."""
