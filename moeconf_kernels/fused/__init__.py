"""The fused experts.

`experts` checks arguments, `direct` and `ops` join autograd, `passes` puts the products in order,
and `steps` picks a kernel for each.
"""

from moeconf_kernels.fused.experts import fused_experts

__all__ = ["fused_experts"]
