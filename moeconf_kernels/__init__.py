"""The MoE layer that a moeconf config describes, and the fused Triton experts behind it."""

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import fused_experts
from moeconf_kernels.reference import reference_experts

__all__ = ["Activation", "fused_experts", "reference_experts"]
