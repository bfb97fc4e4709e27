"""The rule registry. Rules run in the order of these imports."""

# isort: off
from moeconf.rules import values, megatron, launch, backend

# isort: on
from moeconf.rules.registry import RULES, Rule

__all__ = ["RULES", "Rule", "backend", "launch", "megatron", "values"]
