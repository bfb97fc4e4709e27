# Objects are mappings, `mixed_precision` overwrites `model`, and two old defaults disagree.
_target_: megatron.bridge.training.config.ConfigContainer
comm_overlap: null
ddp:
  grad_reduce_in_fp32: true
mixed_precision:
  _target_: megatron.bridge.training.mixed_precision.MixedPrecisionConfig
  bf16: true
  fp8: e4m3
  fp8_param_gather: false
  fp8_recipe: blockwise
  params_dtype:
    _call_: false
    _target_: torch.bfloat16
model:
  _target_: megatron.bridge.models.mla_provider.MLAModelProvider
  activation_func:
    _call_: false
    _target_: torch.nn.functional.silu
  add_bias_linear: false
  attention_backend:
    _args_:
    - 2
    _call_: true
    _target_: megatron.core.transformer.enums.AttnBackend
  expert_model_parallel_size: 4
  expert_tensor_parallel_size: null
  fp8: null
  fp8_recipe: delayed
  gated_linear_unit: true
  hf_model_id: null
  hidden_size: 512
  init_method: null
  kv_lora_rank: 64
  make_vocab_size_divisible_by: 64
  moe_deepep_num_sms: 20
  moe_ffn_hidden_size: 256
  moe_grouped_gemm: true
  moe_hybridep_num_sms: 16
  moe_layer_freq:
  - 0
  - 1
  - 1
  - 1
  moe_router_dtype: fp32
  moe_token_dispatcher_type: flex
  multi_latent_attention: true
  num_attention_heads: 8
  num_layers: 4
  num_moe_experts: 16
  parallel_output: true
  params_dtype:
    _call_: false
    _target_: torch.float32
  pipeline_model_parallel_layout: Et|t|t|tL
  pipeline_model_parallel_size: 2
  q_lora_rank: 96
  seq_length: 2048
  sequence_parallel: true
  tensor_model_parallel_size: 2
  transformer_layer_spec:
    _args_: []
    _partial_: true
    _target_: not.installed.anywhere.block_spec
  virtual_pipeline_model_parallel_size: 2
  vocab_size: 6400
optimizer:
  params_dtype:
    _call_: false
    _target_: torch.float32
peft: null
train:
  exit_signal:
    _args_:
    - 15
    _call_: true
    _target_: signal.Signals
  global_batch_size: 48
  micro_batch_size: 3
