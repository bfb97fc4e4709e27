"""What Megatron checks of its command line before it builds a config.

Where a rule on the config's fields already finds a fault, it is not repeated here.
"""
