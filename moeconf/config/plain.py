"""Turn the objects that Python callers pass into plain values, without importing their makers."""

import enum
import functools
import os
import reprlib
from collections.abc import Mapping
from typing import Any, get_args

from moeconf.config.declare import ActivationName
from moeconf.config.init_methods import NormalInit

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
    if isinstance(value, str):
        return str.__str__(value)  # the text itself, whatever a subclass prints
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if package == "megatron" and kind.__name__ == "PipelineParallelLayerLayout":
        return value.input_data
    if isinstance(value, functools.partial):
        options = value.keywords
        is_normal = _library_name(value.func) == "normal_" and not value.args
        if is_normal and options.keys() == {"mean", "std"} and options["mean"] == 0:
            return NormalInit(options["std"])
    return name if (name := _library_name(value)) in _ACTIVATIONS else value


def _library_name(function: Any) -> str | None:
    """The name of a function of torch or Megatron. A user's own `gelu` is not theirs."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return getattr(function, "__name__", None) if package in ("torch", "megatron") else None


class _Short(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        if x is None or isinstance(x, bool):
            return {None: "null", True: "true", False: "false"}[x]
        if isinstance(x, int) and x.bit_length() > 128:
            return f"a number of {x.bit_length()} bits"
        return super().repr1(x, level)


_SHORT = _Short()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = 12
_SHORT.maxlevel = 3


def show(value: Any) -> str:
    """Spell a value for a message: short, on one line, and with YAML's words."""
    return " ".join(_SHORT.repr(value).splitlines())


def shorten(text: str, most: int = 100) -> str:
    """Cut a user's text for a message, and show that it was cut."""
    return text if len(text) <= most else f"{text[: most - 3]}..."


def differs(value: Any, other: Any) -> bool:
    """Unlike `!=`, this has an answer for arrays and tensors."""
    try:
        return bool(value != other)
    except (ValueError, RuntimeError):
        return True
