"""Wrapping one of Megatron's functions or methods, once."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`, unless it does so already."""
    original = getattr(owner, name)
    wrappers = getattr(original, "moeconf_wrappers", ())
    if wrapper in wrappers:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **named: Any) -> Any:
        return wrapper(original, *args, **named)

    wrapped.moeconf_wrappers = (*wrappers, wrapper)  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)
