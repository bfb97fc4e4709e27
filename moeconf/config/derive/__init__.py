"""The values that Megatron works out from the others."""

from moeconf.config.declare import declarations
from moeconf.config.derive.step import Step

STEPS = declarations(Step, __name__, "parallelism model moe cuda_graphs initialization")
"""In the order in which they run."""
DERIVED = frozenset(name for step in STEPS for name in step.writes)
