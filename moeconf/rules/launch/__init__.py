"""Rules about what Megatron's constructor lets through."""
