"""What Megatron checks of its command line before it builds a config.

Where a rule on the config's fields already finds a fault, it is not repeated here.
"""

# isort: off
from moeconf.rules.command_line import parser, model, parallelism, training

# isort: on
from moeconf.rules.command_line.declare import CHECKS

__all__ = ["CHECKS", "model", "parallelism", "parser", "training"]
