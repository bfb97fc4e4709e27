"""Which megatron-core is installed."""

import importlib

from moeconf.config.versions import MINORS, Minor, is_known, minor_of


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
