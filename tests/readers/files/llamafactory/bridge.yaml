# The keys of the other back end, with a named precision recipe.
model_name_or_path: nobody/small-dense
stage: sft
finetuning_type: lora  # a comment after a value
dataset: notes
cutoff_len: 384
per_device_train_batch_size: 2
max_steps: 12

mixed_precision: bf16_mixed
context_parallel_size: 2
tensor_model_parallel_size: 4
sequence_parallel: true
use_packed_sequences: false
export_hf_on_finish: true
