"""The MoE layer that a moeconf config describes, and the fused Triton experts behind it."""
