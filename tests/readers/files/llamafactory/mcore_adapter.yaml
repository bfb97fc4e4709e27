# The model is only a name, and the trainer completes the recompute settings.
model_name_or_path: nobody/small-moe
stage: sft
do_train: true
dataset: notes
cutoff_len: 768
per_device_train_batch_size: 3
gradient_accumulation_steps: 6
learning_rate: 4e-5
bf16: true

recompute_granularity: full
expert_model_parallel_size: 3
pipeline_model_parallel_size: 2
moe_token_dispatcher_type: alltoall
moe_grouped_gemm: true
use_distributed_optimizer: true
