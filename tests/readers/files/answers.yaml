# The files here were written for these tests, each in the shape of its format's real files.
#
#   values      what moeconf must resolve
#   errors      the codes of its errors, and `warnings` likewise; both are empty unless given
#   variables   what the launcher sets
#   repair      flags with which Megatron takes a file that it refuses as it stands

megatron/variables.yaml:
  variables: {TP: "1", PP: "2", EP: "4", CHUNK: "false", LENGTH: "384", GROUPED: "true", DISPATCHER: alltoall}
  values:
    ffn_hidden_size: 1664
    activation_func: silu
    gated_linear_unit: true
    add_bias_linear: false
    add_qkv_bias: false
    apply_rope_fusion: true
    num_moe_experts: 12
    moe_aux_loss_coeff: 0.002
    moe_grouped_gemm: true
    moe_token_dispatcher_type: alltoall
    pipeline_model_parallel_size: 2
    virtual_pipeline_model_parallel_size: null
    overlap_p2p_comm: false
    expert_model_parallel_size: 4
    sequence_parallel: false
    params_dtype: bfloat16
    pipeline_dtype: bfloat16
    seq_length: 384
    global_batch_size: 24
megatron/anchors.yaml:
  warnings: [ARG006]
  values:
    num_layers: 8
    hidden_size: 384
    moe_router_topk: 2
    moe_router_load_balancing_type: [aux_loss, seq_aux_loss]
    moe_aux_loss_coeff: [0.01, 0.003]
    recompute_modules: [layernorm, moe]
    num_query_groups: 4
    expert_tensor_parallel_size: 2
    sequence_parallel: true
    layernorm_epsilon: 1.0e-6
    layernorm_zero_centered_gamma: true
    bias_activation_fusion: false
    apply_rope_fusion: false
    params_dtype: float16
    micro_batch_size: 2
megatron/latent_attention.yaml:
  values:
    multi_latent_attention: true
    kv_lora_rank: 32
    q_lora_rank: null
    rotary_scaling_factor: 1
    normalization: LayerNorm
    moe_layer_freq: [0, 0, 1, 1, 1, 1, 1]
    moe_router_group_topk: 2
    virtual_pipeline_model_parallel_size: 2
    overlap_p2p_comm: true
    mtp_num_layers: 1
    fp8: e4m3
megatron/hybrid.yaml:
  warnings: [ARG107]
  values:
    is_hybrid_model: true
    num_layers: 6
    mtp_num_layers: 2
    num_query_groups: 8
    activation_func: squared_relu
    gated_linear_unit: false
megatron/uneven_pipeline.yaml:
  errors: [PIP501]
  repair: {--decoder-first-pipeline-num-layers: 2, --decoder-last-pipeline-num-layers: 3}
  values: {num_layers_in_first_pipeline_stage: 2, num_layers_in_last_pipeline_stage: 3}
megatron/quoted_pattern.yaml:
  errors: [ARG003]
  repair: {--moe-layer-freq: "([0]+[1]*4)"}
  values: {moe_layer_freq: [0, 1, 1, 1, 1]}
megatron/deterministic.yaml:
  errors: [ARG304]
  repair: {--no-moe-router-aux-loss-fusion: true}
  values: {moe_router_fusion: true, moe_router_aux_loss_fusion: false, attention_softmax_in_fp32: false}
megatron/unknown_choice.yaml:
  warnings: [ARG011]
  repair: {--async-strategy: false}
  values: {num_layers: 2}
megatron/expert_grid.yaml:
  errors: [PAR502]
  values: {expert_tensor_parallel_size: 2}

huggingface/mixtral.json:
  values:
    num_layers: 6
    num_query_groups: 3
    kv_channels: 32
    num_moe_experts: 6
    moe_ffn_hidden_size: 896
    moe_router_topk: 2
    moe_router_pre_softmax: false
    moe_aux_loss_coeff: 0.03
    layernorm_epsilon: 2.0e-5
    normalization: RMSNorm
    activation_func: silu
    gated_linear_unit: true
    add_bias_linear: false
    qk_layernorm: false
    window_size: null
    params_dtype: float16
    fp16: true
huggingface/qwen2_moe.json:
  values:
    num_moe_experts: 10
    ffn_hidden_size: 1024
    moe_ffn_hidden_size: 160
    moe_shared_expert_intermediate_size: 640
    moe_shared_expert_gate: true
    moe_router_pre_softmax: true
    add_qkv_bias: true
    window_size: null
huggingface/qwen3_moe.json:
  values:
    kv_channels: 64
    num_moe_experts: 18
    moe_ffn_hidden_size: 192
    moe_router_pre_softmax: false
    qk_layernorm: true
    add_qkv_bias: false
    params_dtype: bfloat16
    bf16: true
huggingface/qwen3_5_moe.json:
  values:
    hidden_size: 384
    activation_func: silu
    num_moe_experts: 20
    moe_router_topk: 5
    moe_ffn_hidden_size: 96
    moe_shared_expert_intermediate_size: 128
    moe_shared_expert_gate: true
    moe_router_pre_softmax: false
    experimental_attention_variant: gdn
    linear_attention_freq: [1, 1, 0, 1, 1, 0]
    linear_conv_kernel_dim: 3
    linear_key_head_dim: 32
    linear_value_head_dim: 48
    linear_num_key_heads: 4
    linear_num_value_heads: 8
    attention_output_gate: true
    layernorm_zero_centered_gamma: true
    qk_layernorm: true
    mtp_num_layers: 1
    params_dtype: bfloat16
huggingface/gpt_oss.json:
  values:
    kv_channels: 48
    num_moe_experts: 12
    moe_ffn_hidden_size: 320
    activation_func: quick_gelu
    activation_func_clamp_value: 7.0
    glu_linear_offset: 1.0
    add_bias_linear: true
    add_qkv_bias: true
    softmax_type: learnable
    window_size: [47, 0]
    window_attn_skip_freq: 2
    params_dtype: bfloat16
huggingface/deepseek_v2.json:
  values:
    multi_latent_attention: true
    q_lora_rank: null
    kv_lora_rank: 80
    qk_head_dim: 48
    qk_pos_emb_head_dim: 16
    v_head_dim: 40
    rotary_base: 20000
    rotary_scaling_factor: 8
    mscale_all_dim: 0.5
    num_moe_experts: 24
    moe_layer_freq: [0, 1, 1, 1, 1, 1]
    moe_shared_expert_intermediate_size: 336
    moe_router_score_function: softmax
    moe_router_pre_softmax: true
    moe_router_enable_expert_bias: false
huggingface/deepseek_v3.json:
  values:
    q_lora_rank: 144
    moe_layer_freq: [0, 0, 1, 1, 1, 1]
    moe_shared_expert_intermediate_size: 112
    moe_router_score_function: sigmoid
    moe_router_pre_softmax: true
    moe_router_enable_expert_bias: true
    moe_router_num_groups: 4
    moe_router_group_topk: 2
    moe_router_topk_scaling_factor: 1.75
    mtp_num_layers: 1
    fp8: null
huggingface/kimi_k2.json:
  values:
    multi_latent_attention: true
    qk_layernorm: true
    rotary_base: 30000
    moe_layer_freq: [0, 1, 1, 1, 1, 1]
    moe_aux_loss_coeff: 0.004
    moe_router_enable_expert_bias: true

bridge/dump.yaml:
  values:
    activation_func: silu
    attention_backend: fused
    params_dtype: bfloat16
    fp8: e4m3
    fp8_recipe: blockwise
    q_lora_rank: 96
    moe_layer_freq: [0, 1, 1, 1]
    expert_tensor_parallel_size: 1
    pipeline_model_parallel_layout: Et|t|t|tL
    seq_length: 2048
    micro_batch_size: 3
bridge/overrides.yaml:
  values:
    tensor_model_parallel_size: 2
    pipeline_model_parallel_size: 3
    expert_model_parallel_size: 3
    sequence_parallel: true
    seq_length: 768
    global_batch_size: 96
llamafactory/mcore_adapter.yaml:
  values:
    seq_length: 768
    micro_batch_size: 3
    bf16: true
    recompute_granularity: full
    expert_model_parallel_size: 3
    pipeline_model_parallel_size: 2
    moe_token_dispatcher_type: alltoall
    moe_grouped_gemm: true
llamafactory/bridge.yaml:
  values:
    seq_length: 384
    params_dtype: bfloat16
    context_parallel_size: 2
    tensor_model_parallel_size: 4
    sequence_parallel: true

