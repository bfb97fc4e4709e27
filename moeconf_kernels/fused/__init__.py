"""The fused experts: `experts` checks arguments, `ops` joins autograd, `steps` picks kernels."""

from moeconf_kernels.fused.experts import fused_experts

__all__ = ["fused_experts"]
