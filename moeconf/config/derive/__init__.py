"""The values that Megatron works out from the others. Steps run in the order of these imports."""

# isort: off
from moeconf.config.derive import parallelism, model, moe, cuda_graphs, initialization

# isort: on
from moeconf.config.derive.registry import DERIVED, STEPS, derive

__all__ = [
    "DERIVED",
    "STEPS",
    "cuda_graphs",
    "derive",
    "initialization",
    "model",
    "moe",
    "parallelism",
]
