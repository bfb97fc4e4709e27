"""The rules of Megatron's own constructors. They run in the order of these imports."""

# isort: off
from moeconf.rules.megatron import (
    parallelism,
    context,
    pipeline,
    attention,
    variants,
    precision,
    activations,
    experts,
    routing,
    overlap,
    memory,
    residuals,
    cuda_graphs,
    packed_graphs,
    inference,
    deprecations,
)

# isort: on
__all__ = [
    "activations",
    "attention",
    "context",
    "cuda_graphs",
    "deprecations",
    "experts",
    "inference",
    "memory",
    "overlap",
    "packed_graphs",
    "parallelism",
    "pipeline",
    "precision",
    "residuals",
    "routing",
    "variants",
]
