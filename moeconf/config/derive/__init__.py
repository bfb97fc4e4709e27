"""The values that Megatron works out from the others."""

from moeconf.config.derive.registry import DERIVED, STEPS, derive

__all__ = ["DERIVED", "STEPS", "derive"]
