"""Telling the user whether the kernels run. Each line appears once in a process."""

import functools
import logging
import warnings


class CannotFuse(Exception):
    """The layer is not what the kernels compute. The message says why, the same for every layer."""


@functools.cache
def warn_of_fallback(reason: str) -> None:
    warnings.warn(f"moeconf leaves the experts to Megatron's own forward: {reason}.", stacklevel=3)


@functools.cache
def log_first_fused_layer() -> None:
    # Python and the trainers hide lower levels by default, and this line is there to be seen.
    logging.getLogger("moeconf").warning("moeconf: the experts run on the fused kernels")
