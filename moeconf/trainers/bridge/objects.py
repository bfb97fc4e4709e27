"""A live `ConfigContainer` as the dump that Bridge would write of it. Nothing is imported."""

import dataclasses
import enum
import functools
import sys
from collections.abc import Mapping
from typing import Any

from moeconf.readers.values import FIELDS
from moeconf.releases import DEFAULT, release
from moeconf.trainers.bridge.tables import SECTIONS

_MOST_LEVELS = 6


def dump_of(container: Any) -> dict[str, Any]:
    present = [name for name in SECTIONS if hasattr(container, name)]
    dump = {name: _plain(getattr(container, name), _MOST_LEVELS) for name in present}
    # Its classes derive from those of the Megatron that this process has imported.
    version = getattr(sys.modules.get("megatron.core"), "__version__", None)
    if release(version) is not DEFAULT and isinstance(dump.get("model"), dict):
        dump["model"]["megatron_version"] = release(version).minor
    return {"_target_": "megatron.bridge.training.config.ConfigContainer", **dump}


def _plain(value: Any, levels: int) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if _name_of(type(value)) == "torch.dtype":
        return {"_target_": str(value)}
    if isinstance(value, functools.partial):
        return _object(value.func, value.keywords, levels)
    if callable(value) and hasattr(value, "__name__"):
        return {"_target_": _name_of(value)}
    if levels and isinstance(value, list | tuple):
        return [_plain(item, levels - 1) for item in value]
    if levels and isinstance(value, Mapping):
        return {key: _plain(item, levels - 1) for key, item in value.items()}
    return _object(type(value), _attributes(value), levels)


def _attributes(value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(value):
        # Megatron replaces a pipeline layout with an object, which keeps what it was made from.
        return {"input_data": value.input_data} if hasattr(value, "input_data") else {}
    declared = [field.name for field in dataclasses.fields(value)]
    # Recipes also set fields that their provider's class does not declare.
    added = [name for name in getattr(value, "__dict__", ()) if name in FIELDS]
    return {name: getattr(value, name) for name in [*declared, *added] if hasattr(value, name)}


def _object(maker: Any, arguments: Mapping[str, Any], levels: int) -> dict[str, Any]:
    inside = {name: _plain(item, levels - 1) for name, item in arguments.items()} if levels else {}
    return {"_target_": _name_of(maker), **inside}


def _name_of(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__name__', '')}"
