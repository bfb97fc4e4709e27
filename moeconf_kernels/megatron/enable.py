"""Importing this module calls `register_megatron()`, for trainers that take a module or a file."""

import os
import sys

if not __package__:
    # ms-swift puts a file's folder on the path, where our modules would hide others.
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]

from moeconf_kernels.megatron import register_megatron

register_megatron()
