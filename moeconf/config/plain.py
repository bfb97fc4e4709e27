"""Turn the objects that Python callers pass into plain values, without importing their makers."""

import enum
import reprlib
from collections.abc import Mapping
from typing import Any, get_args

from moeconf.config.declare import ActivationName

_PLAIN_TYPES = frozenset({bool, int, float, str, list, dict, type(None)})
_ACTIVATIONS = frozenset(get_args(ActivationName))


def plain(value: Any) -> Any:
    """Convert the outermost level of `value`. What has no plain form comes back as it is."""
    kind = type(value)
    if kind in _PLAIN_TYPES:
        return value
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    package = kind.__module__.partition(".")[0]
    if package == "omegaconf":
        from omegaconf import OmegaConf

        return OmegaConf.to_container(value, resolve=True)
    if package == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    if package == "torch" and kind.__name__ == "dtype":
        return str(value).removeprefix("torch.")
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if callable(value) and getattr(value, "__name__", None) in _ACTIVATIONS:
        maker = (getattr(value, "__module__", None) or "").partition(".")[0]
        return value.__name__ if maker in ("torch", "megatron") else value
    return value


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = 12


def show(value: Any) -> str:
    """Spell a value for a message: short, on one line, and with YAML's words."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    return _SHORT.repr(value)
