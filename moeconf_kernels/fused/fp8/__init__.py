"""The experts in block-scaled FP8, as `moeconf_kernels.blockwise` defines it.

Hopper's FP8 MMAs need both operands contiguous along the sum, and no block may span two experts.
So the kernels of `quantize` and `activation` write every operand afresh, as the squares that
`operands` describes, and the GEMMs gather nothing. `hopper` and `portable` offer the same two
GEMMs, `families` chooses between them, `mlp` puts the kernels in order, and `ops` is for compilers.

This module, `operands` and `ops` load without Triton.
"""
