# yaml-language-server: $schema=../schema/moeconf.schema.json
# A small model whose MoE layer trains in seconds on a laptop. Starts on 1 GPU, or on none.

# Architecture
num_layers: 2
hidden_size: 128
num_attention_heads: 4
vocab_size: 1024
normalization: RMSNorm
layernorm_epsilon: 1.0e-5
hidden_dropout: 0.0
attention_dropout: 0.0
activation_func: silu
gated_linear_unit: true
add_bias_linear: false

# Experts: a softmax over the two chosen logits
num_moe_experts: 8
moe_ffn_hidden_size: 128
moe_router_topk: 2
moe_router_load_balancing_type: aux_loss
moe_aux_loss_coeff: 0.01

# Precision and kernels
bf16: true
params_dtype: bfloat16
moe_grouped_gemm: true
moe_token_dispatcher_type: alltoall

# Batch
seq_length: 128
micro_batch_size: 2
global_batch_size: 64
