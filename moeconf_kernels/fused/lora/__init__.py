"""The thin kernels of low-rank adapters, in plain Triton, which every family shares.

No adapter is ever added to its weight. For one projection, with rows x and their gradient g:

| Pass | `project` | The family's GEMM | `gradient` |
|---|---|---|---|
| forward | u = scale * x @ a.T | x @ w.T + u @ b.T | |
| backward | v = scale * g @ b | g @ w + v @ a | v.T @ x for a, and g.T @ u for b |

The GEMM takes its second term as further steps along the sum. `convert` first *packs* the factors
for that: it gives them the weight's dtype and orientation, and pads the rank with zeros. u is kept
between the passes. Packed factors can be larger than the pre-activation, and are then made again.

On a short batch the host's time for a launch exceeds the GPU's, so `convert` and `gradient` do up
to four jobs in one. Each job has its own range of programs. This module loads without Triton.
"""

SMALLEST_RANK = 16
"""The least that a tensor core multiplies."""


def padded_rank(rank: int) -> int:
    padded = SMALLEST_RANK
    while padded < rank:
        padded *= 2
    return padded
