defaults: a_parent_that_is_not_here.yaml
policy:
  precision: float16
  train_micro_batch_size: 3
  megatron_cfg:
    enabled: true
    pipeline_dtype: ${policy.precision}
    expert_model_parallel_size: ${mul:2, 3}
