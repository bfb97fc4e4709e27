"""The rules of Megatron's own constructors."""
