# A patch of a Python recipe: what it leaves out is unknown, not the dataclass's default.
train:
  micro_batch_size: 3
  global_batch_size: 96
  eval_iters: 2
model:
  expert_model_parallel_size: 3
  pipeline_model_parallel_size: 3
  tensor_model_parallel_size: 2
  sequence_parallel: true
  freeze_vision_model: true
  seq_length: 768
mixed_precision:
  dtype: bf16
optimizer:
  adam_eps: 1e-9
checkpoint:
  load: null
