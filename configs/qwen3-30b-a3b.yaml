# yaml-language-server: $schema=../schema/moeconf.schema.json
# Qwen3-30B-A3B: 30.5B parameters, 3.4B active. Starts on 16 GPUs.

# Architecture
num_layers: 48
hidden_size: 2048
ffn_hidden_size: 6144
num_attention_heads: 32
num_query_groups: 4
kv_channels: 128
qk_layernorm: true
vocab_size: 151936
normalization: RMSNorm
layernorm_epsilon: 1.0e-6
hidden_dropout: 0.0
attention_dropout: 0.0
activation_func: silu
gated_linear_unit: true
add_bias_linear: false

# Experts: a softmax over the eight chosen logits
num_moe_experts: 128
moe_ffn_hidden_size: 768
moe_router_topk: 8
moe_router_dtype: fp32
moe_router_load_balancing_type: aux_loss
moe_aux_loss_coeff: 0.001

# Precision and kernels
bf16: true
params_dtype: bfloat16
pipeline_dtype: bfloat16
moe_grouped_gemm: true
moe_token_dispatcher_type: alltoall

# Parallelism: EP 8 x PP 2
expert_model_parallel_size: 8
pipeline_model_parallel_size: 2

# Batch
seq_length: 4096
micro_batch_size: 1
global_batch_size: 256

# Positions
position_embedding_type: rope
rotary_base: 1000000
