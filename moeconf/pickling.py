"""Pickles name a class by its module. These helpers keep that name valid when files move."""

import dataclasses
import sys
from collections.abc import Container, Mapping
from types import ModuleType
from typing import Any


def publish(package: str) -> None:
    """Make pickle name whatever `package` exports by that package, and not by its file."""
    module = sys.modules[package]
    for name in module.__all__:
        getattr(module, name).__module__ = package


def keep_old_names(modules: Mapping[str, Mapping[str, object]]) -> None:
    """Let pickle find each object under the module and name by which it was once stored.

    What still has that name is left alone. A module that still exists must be imported by now.
    """
    for path, objects in modules.items():
        module = sys.modules.setdefault(path, ModuleType(path, "Only for old pickles."))
        for name, successor in objects.items():
            vars(module).setdefault(name, successor)


def missing_fields(cls: Any, present: Container[str]) -> dict[str, Any]:
    """Defaults for the fields of a dataclass that are not `present`, and that an instance would
    not find on its class."""
    missing = {}
    for field in dataclasses.fields(cls):
        if field.name in present:
            continue
        if field.default_factory is not dataclasses.MISSING:
            missing[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING and hasattr(cls, "__slots__"):
            missing[field.name] = field.default
    return missing
