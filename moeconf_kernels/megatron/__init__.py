"""The fused experts inside Megatron's own MoE layer.

`registration` puts `FusedExperts` into the layers. `linear` holds the parameters and their
gradients, and `autograd` runs the kernels. This module loads without Megatron and Triton.
"""

import importlib
from typing import TYPE_CHECKING, Any

from moeconf.config.versions import MINORS, Minor, is_known, minor_of

if TYPE_CHECKING:
    from moeconf_kernels.megatron.experts import FusedExperts

__all__ = ["FusedExperts", "register_megatron"]


def register_megatron() -> None:
    """Give the fused experts to each MoE layer that Megatron builds from now on.

    A layer whose config they cannot compute exactly keeps Megatron's, with a warning. A second
    call changes nothing.
    """
    installed_release()
    from moeconf_kernels.megatron.registration import register

    register()


def installed_release() -> Minor:
    """Raises an ImportError unless it is one that the fused experts support."""
    supported = f"the fused experts need megatron-core {MINORS[0]} to {MINORS[-1]}"
    try:
        version = importlib.import_module("megatron.core").__version__
    except ImportError as error:
        raise ImportError(f"{supported}, which failed to import: {error}") from error
    if not is_known(version):
        raise ImportError(f"{supported}, but {version} is installed")
    return minor_of(version)


def __getattr__(name: str) -> Any:
    if name != "FusedExperts":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    installed_release()
    return importlib.import_module(f"{__name__}.experts").FusedExperts
