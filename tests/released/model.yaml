# The model that the pinned commands read.
num_layers: 4
hidden_size: 256
num_attention_heads: 8
vocab_size: 1000
add_bias_linear: false
num_moe_experts: 8
moe_token_dispatcher_type: alltoall
pipeline_model_parallel_size: 2
pipeline_dtype: bfloat16
params_dtype: bfloat16
bf16: true
seq_length: 128
micro_batch_size: 1
global_batch_size: 16
