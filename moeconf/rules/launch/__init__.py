"""Rules about what Megatron's constructor lets through. They run in the order of these imports."""

# isort: off
from moeconf.rules.launch import patterns, grids, stages, widths, batches, routing, experts
from moeconf.rules.launch import dispatch, context, modules, ignored, quantization, memory

# isort: on
__all__ = [
    "batches",
    "context",
    "dispatch",
    "experts",
    "grids",
    "ignored",
    "memory",
    "modules",
    "patterns",
    "quantization",
    "routing",
    "stages",
    "widths",
]
