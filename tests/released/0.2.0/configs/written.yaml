# yaml-language-server: $schema=../schema/moeconf.schema.json
# DeepSeek-V3: 671B parameters, 38B active, and an MTP layer of 11.6B. Starts on 1024 GPUs.

# Architecture
num_layers: 61
hidden_size: 7168
ffn_hidden_size: 18432
num_attention_heads: 128
vocab_size: 129280
mtp_num_layers: 1
normalization: RMSNorm
layernorm_epsilon: 1.0e-6
hidden_dropout: 0.0
attention_dropout: 0.0
activation_func: silu
gated_linear_unit: true
add_bias_linear: false

# Multi-latent attention
multi_latent_attention: true
q_lora_rank: 1536
kv_lora_rank: 512
qk_head_dim: 128
qk_pos_emb_head_dim: 64
v_head_dim: 128
qk_layernorm: true
rope_type: yarn
rotary_base: 10000
rotary_scaling_factor: 40
mscale: 1.0
mscale_all_dim: 1.0

# Experts: sigmoid scores and a balancing bias pick eight, from the best four of eight groups
num_moe_experts: 256
moe_layer_freq: "[0]*3+[1]*58"
moe_ffn_hidden_size: 2048
moe_shared_expert_intermediate_size: 2048
moe_router_topk: 8
moe_router_score_function: sigmoid
moe_router_num_groups: 8
moe_router_group_topk: 4
moe_router_topk_scaling_factor: 2.5
moe_router_enable_expert_bias: true
moe_router_dtype: fp32
moe_router_load_balancing_type: seq_aux_loss
moe_aux_loss_coeff: 1.0e-4

# Precision and kernels
bf16: true
params_dtype: bfloat16
pipeline_dtype: bfloat16
bias_activation_fusion: true
moe_grouped_gemm: true
moe_token_dispatcher_type: alltoall

# Parallelism: EP 64 x PP 16, with attention split by TP 2
tensor_model_parallel_size: 2
sequence_parallel: true
expert_model_parallel_size: 64
expert_tensor_parallel_size: 1
pipeline_model_parallel_size: 16
# 32 chunks, two to a stage: E is the embedding, t a layer, m the MTP layer and L the loss.
pipeline_model_parallel_layout: "Et*3|(tt|)*29,m|L"

# Without this, the first stage needs 112 GiB.
recompute_granularity: selective
recompute_modules: [mla_up_proj, moe_act, layernorm]

# Batch
seq_length: 4096
micro_batch_size: 1
global_batch_size: 8192
