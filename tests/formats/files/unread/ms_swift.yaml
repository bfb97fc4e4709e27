# Mostly Megatron's field names, but the model is a name.
model: nobody/small-moe
tuner_type: full
max_length: 768
expert_model_parallel_size: 6
moe_aux_loss_coeff: 5e-4
micro_batch_size: 3
