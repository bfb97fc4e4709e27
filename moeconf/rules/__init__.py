"""The rule registry. Rules run in the order of these imports."""

# isort: off
from moeconf.rules import values, megatron, launch, backend, files, layer

# isort: on
from moeconf.rules.registry import RULES, Rule

__all__ = ["RULES", "Rule", "backend", "files", "launch", "layer", "megatron", "values"]
