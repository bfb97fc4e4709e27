"""The weights: their initial values, distributed checkpoints, and Megatron's state dict."""
