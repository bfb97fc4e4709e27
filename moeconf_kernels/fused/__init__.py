"""The fused experts.

`experts` checks the arguments, and `eager` or `ops` joins autograd. `mlp` puts the GEMMs in order,
and runs them on the kernel family that `families` chooses: `hopper` or `portable`. `presorted` does
as `mlp` for rows that arrive sorted. `fp8` has the same parts for block-scaled FP8.
"""

from moeconf_kernels.fused.experts import fused_experts, quantize_experts

__all__ = ["fused_experts", "quantize_experts"]
