# One section of verl's config, whose top level looks like a flat file.
_target_: verl.workers.config.McoreEngineConfig
expert_model_parallel_size: 6
sequence_parallel: True
override_transformer_config:
  moe_router_dtype: fp32
