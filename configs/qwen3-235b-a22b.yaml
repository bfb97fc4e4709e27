# yaml-language-server: $schema=../schema/moeconf.schema.json
# Qwen3-235B-A22B: 235B parameters, 22B active. Starts on 256 GPUs.

# Architecture
num_layers: 94
hidden_size: 4096
ffn_hidden_size: 12288
num_attention_heads: 64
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
moe_ffn_hidden_size: 1536
moe_router_topk: 8
moe_router_dtype: fp32
moe_router_load_balancing_type: aux_loss
moe_aux_loss_coeff: 0.001

# Precision and kernels
bf16: true
params_dtype: bfloat16
pipeline_dtype: bfloat16
bias_activation_fusion: true
moe_grouped_gemm: true
moe_token_dispatcher_type: alltoall

# Parallelism: EP 32 x PP 8, with attention split by TP 2
tensor_model_parallel_size: 2
sequence_parallel: true
expert_model_parallel_size: 32
expert_tensor_parallel_size: 1
pipeline_model_parallel_size: 8
virtual_pipeline_model_parallel_size: 4
# 94 layers, the embedding and the loss make 96: three to each of the 32 chunks.
account_for_embedding_in_pipeline_split: true
account_for_loss_in_pipeline_split: true

# Batch
seq_length: 4096
micro_batch_size: 1
global_batch_size: 2048

# Positions
position_embedding_type: rope
rotary_base: 1000000
