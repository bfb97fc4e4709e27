"""What the commonest of Megatron's flags that have no field do, by their destinations."""

MEANINGS = {
    # The model
    "swiglu": "The MLPs and experts are gated, with SiLU as the activation.",
    "squared_relu": "The MLPs and experts use the square of ReLU as their activation.",
    "quick_geglu": "The MLPs and experts are gated, with the sigmoid form of GELU.",
    "group_query_attention": "Unless this is on, `--num-query-groups` has no effect.",
    "untie_embeddings_and_output_weights": "The output layer then has a matrix of its own.",
    "padded_vocab_size": "The rows of the embedding, in place of those that Megatron works out.",
    "spec": "The module and the name of a layer spec that replaces the built-in one, or `local`.",
    "num_layers_per_virtual_pipeline_stage": (
        "Interleaves the pipeline: each rank holds several chunks of this many layers."
    ),
    "recompute_activations": "Short for `--recompute-granularity selective`.",
    "accumulate_allreduce_grads_in_fp32": (
        "Gradients are summed and reduced in float32. `--bf16` turns this on by itself."
    ),
    # The optimizer and its schedule
    "lr": "The learning rate at the end of the warm-up, from which it decays.",
    "min_lr": "The learning rate at the end of the decay.",
    "lr_decay_style": "The curve from `--lr` down to `--min-lr`.",
    "lr_decay_iters": "The step at which the decay ends. Without it, that is the last step.",
    "lr_decay_samples": "The sample at which the decay ends, in a run that counts samples.",
    "lr_warmup_iters": "The steps over which the learning rate rises to `--lr`.",
    "lr_warmup_samples": "The samples over which the learning rate rises to `--lr`.",
    "lr_warmup_fraction": "The length of the warm-up, as a share of the decay's steps or samples.",
    "weight_decay": "How strongly each step pulls the weights towards zero.",
    "clip_grad": "Gradients whose global norm is larger are scaled down to it. 0 turns that off.",
    "adam_beta1": "The decay of Adam's running mean of the gradients.",
    "adam_beta2": "The decay of Adam's running mean of the squared gradients.",
    "adam_eps": "What Adam adds to its denominator, so that it is never zero.",
    "loss_scale": "A fixed factor on the loss. Without it, float16 gets a factor that adapts.",
    # The run
    "train_iters": "The optimizer steps of the whole run, those before a resume included.",
    "train_samples": "The length of the whole run in samples, in place of `--train-iters`.",
    "eval_interval": "The training steps between two validations.",
    "eval_iters": "The global batches of one validation, and of the test.",
    "exit_interval": "The job ends at a step that is a multiple of this.",
    "exit_duration_in_mins": "The job ends once it has trained for this many minutes.",
    "seed": "Seeds the initial weights, dropout and the order of the data.",
    "distributed_timeout_minutes": "How long a collective waits for the other ranks.",
    "log_interval": "The steps between two lines of the training log.",
    "tensorboard_dir": "The folder for TensorBoard's event files.",
    # Checkpoints
    "save": "The folder into which checkpoints are written.",
    "save_interval": "The steps between two checkpoints.",
    "load": "The folder whose latest checkpoint the job resumes from.",
    "pretrained_checkpoint": "The weights to start from while `--load` has no checkpoint yet.",
    "finetune": "Only the checkpoint's weights are loaded, and the steps count from 0.",
    "no_load_optim": "The optimizer starts afresh, whatever the checkpoint holds.",
    "no_load_rng": "The random generators start from the seed, and not from the checkpoint.",
    "no_save_optim": "Checkpoints then lack the optimizer's state.",
    "no_save_rng": "Checkpoints then lack the state of the random generators.",
    "ckpt_format": "The format in which checkpoints are written.",
    "async_save": "Training goes on while a checkpoint is written.",
    "use_checkpoint_args": "The checkpoint's architecture then overrides the command line's.",
    # Data
    "data_path": "The prefixes of indexed datasets. A weight may stand before each.",
    "split": "The shares of `--data-path` for training, validation and test, such as 98,2,0.",
    "data_cache_path": "The folder for the indices that are built from the datasets.",
    "mock_data": "The job trains on made-up tokens, and reads no dataset.",
    "num_workers": "The processes of each data loader.",
    "tokenizer_type": "The kind of tokenizer, which decides what files it needs.",
    "tokenizer_model": "The tokenizer's file, or its folder or hub id for Hugging Face's.",
}
