# yaml-language-server: $schema=../schema/moeconf.schema.json
# Mixtral-8x7B: 46.7B parameters, 12.9B active. Starts on 32 GPUs.

# Architecture
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
num_query_groups: 8
vocab_size: 32000
normalization: RMSNorm
layernorm_epsilon: 1.0e-5
hidden_dropout: 0.0
attention_dropout: 0.0
activation_func: silu
gated_linear_unit: true
add_bias_linear: false

# Experts: a softmax over the two chosen logits
num_moe_experts: 8
moe_ffn_hidden_size: 14336
moe_router_topk: 2
moe_router_load_balancing_type: aux_loss
moe_aux_loss_coeff: 0.02

# Precision and kernels
bf16: true
params_dtype: bfloat16
pipeline_dtype: bfloat16
bias_activation_fusion: true
moe_grouped_gemm: true
moe_token_dispatcher_type: alltoall

# Parallelism: EP 8 x PP 4
expert_model_parallel_size: 8
pipeline_model_parallel_size: 4

# Batch
seq_length: 4096
micro_batch_size: 1
global_batch_size: 256

# Positions
position_embedding_type: rope
rotary_base: 1000000
