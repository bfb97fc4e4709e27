# yaml-language-server: $schema=../schema/moeconf.schema.json
# gpt-oss-20b: 20.9B parameters, 4.2B active. Starts on 16 GPUs.

# Architecture
num_layers: 24
hidden_size: 2880
ffn_hidden_size: 2880
num_attention_heads: 64
num_query_groups: 8
kv_channels: 64
vocab_size: 201088
normalization: RMSNorm
layernorm_epsilon: 1.0e-5
hidden_dropout: 0.0
attention_dropout: 0.0
add_bias_linear: true
add_qkv_bias: true

# Attention sinks, and a window of 128 tokens on every other layer
softmax_type: learnable
window_size: [127, 0]
window_attn_skip_freq: 2

# The activation: quick_gelu(gate) * (linear + 1), both clamped at 7
activation_func: quick_gelu
gated_linear_unit: true
glu_linear_offset: 1.0
activation_func_clamp_value: 7.0

# Experts: a softmax over the four chosen logits
num_moe_experts: 32
moe_ffn_hidden_size: 2880
moe_router_topk: 4
moe_router_dtype: fp32
moe_router_load_balancing_type: none

# Precision and kernels
bf16: true
params_dtype: bfloat16
pipeline_dtype: bfloat16
moe_grouped_gemm: true
moe_token_dispatcher_type: alltoall

# Parallelism: EP 8 x PP 2
expert_model_parallel_size: 8
pipeline_model_parallel_size: 2
# If you add CP: only this exchange carries sinks, and it must split the 8 KV heads.
cp_comm_type: a2a

# Batch
seq_length: 4096
micro_batch_size: 1
global_batch_size: 256

# Positions
position_embedding_type: yarn
rotary_base: 150000
yarn_rotary_scaling_factor: 32
yarn_correction_range_round_to_int: false
