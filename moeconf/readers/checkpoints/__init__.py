"""Read Megatron's and Bridge's checkpoints without torch, and without their tensors' data."""

from moeconf.readers.checkpoints.iteration import read_iteration
from moeconf.readers.checkpoints.search import Found, search

__all__ = ["Found", "read_iteration", "search"]
