"""Rules about what Megatron's constructors let through."""
