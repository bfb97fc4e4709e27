# yaml-language-server: $schema=../schema/moeconf.schema.json
# DeepSeek-V2-Lite: 15.7B parameters, 2.7B active. Starts on 8 GPUs.

# Architecture
num_layers: 27
hidden_size: 2048
ffn_hidden_size: 10944
num_attention_heads: 16
vocab_size: 102400
normalization: RMSNorm
layernorm_epsilon: 1.0e-6
hidden_dropout: 0.0
attention_dropout: 0.0
activation_func: silu
gated_linear_unit: true
add_bias_linear: false

# Multi-latent attention
multi_latent_attention: true
q_lora_rank: null
kv_lora_rank: 512
qk_head_dim: 128
qk_pos_emb_head_dim: 64
v_head_dim: 128
qk_layernorm: true
rope_type: yarn
rotary_base: 10000
rotary_scaling_factor: 40
mscale: 0.707
mscale_all_dim: 0.707

# Experts: a softmax over all 64, of which six are kept as they are; two shared experts
num_moe_experts: 64
moe_layer_freq: "[0]*1+[1]*26"
moe_ffn_hidden_size: 1408
moe_shared_expert_intermediate_size: 2816
moe_router_topk: 6
moe_router_pre_softmax: true
moe_router_dtype: fp32
moe_router_load_balancing_type: seq_aux_loss
moe_aux_loss_coeff: 0.001

# Precision and kernels
bf16: true
params_dtype: bfloat16
moe_grouped_gemm: true
moe_token_dispatcher_type: alltoall

# Parallelism: EP 8
expert_model_parallel_size: 8

# Batch
seq_length: 4096
micro_batch_size: 1
global_batch_size: 512
