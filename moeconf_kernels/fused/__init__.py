"""The fused experts.

`experts` checks the arguments, and `eager` or `ops` joins autograd. Each of the `precisions` has
one forward and one backward pass, as `passes` describes them, for tokens and for rows that arrive
sorted: `mlp`, and `fp8.mlp` for block-scaled FP8. A pass puts the GEMMs in order, and runs them on
the kernel family that `families` chooses. `lora` has the thin kernels of adapters, and
`decoding` the device code with which the GEMMs read packed weights.
"""

from moeconf_kernels.fused.experts import fused_experts, quantize_experts

__all__ = ["fused_experts", "quantize_experts"]
