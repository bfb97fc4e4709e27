"""What a GPU needs beyond `torch.cuda.max_memory_allocated`. docs/evidence.md has the runs."""

import re

from moeconf.environment import Environment

OUTSIDE_TORCH = 2 * 2**30
"""The CUDA context and NCCL's buffers."""
_OF_WHAT_CHANGES, _OF_THE_PEAK = 0.25, 0.11
"""What the default allocator reserved beyond the peak in the median run, as a share of the tensors
that come and go, and of the whole peak. State is allocated once, and leaves no holes."""
_WITH_EXPANDABLE_SEGMENTS = 0.3
"""The most of that which was left, in the runs that were repeated with them."""
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF")


def allowance(peak: float, changing: float, expandable: bool) -> float:
    """`changing` is the part of the peak that is activations and temporary tensors."""
    holes = min(_OF_WHAT_CHANGES * changing, _OF_THE_PEAK * peak)
    if expandable:
        holes *= _WITH_EXPANDABLE_SEGMENTS
    return holes + OUTSIDE_TORCH


def has_expandable_segments(env: Environment) -> bool:
    """torch reads only the first of these variables that is set."""
    variables = env.variables or {}
    settings = next((variables[name] for name in _VARIABLES if name in variables), "")
    return re.search(r"\bexpandable_segments\s*:\s*True\b", str(settings)) is not None
