"""The rule registry. Rules run in the order of these imports."""

# isort: off
from moeconf.rules import values, megatron, launch, backend, files, command_line, layer

# isort: on
from moeconf.rules.registry import RULES, Rule

__all__ = [
    "RULES",
    "Rule",
    "backend",
    "command_line",
    "files",
    "launch",
    "layer",
    "megatron",
    "values",
]
