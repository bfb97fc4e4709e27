"""Megatron's command line: its table of flags, and what it works out from parsed ones."""
