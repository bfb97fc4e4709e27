"""Pickles name a class by its module. These helpers keep that name valid when files move."""

import copyreg
import dataclasses
import functools
import importlib
import sys
from collections.abc import Container, Mapping
from types import ModuleType
from typing import Any

_PACKAGES = ("moeconf", "moeconf_kernels")


def publish(package: str) -> None:
    """Make pickle name whatever `package` exports by that package, and not by its file.

    A class keeps its `__module__`, by which `inspect` and documentation tools find its source.
    """
    module = sys.modules[package]
    for name in module.__all__:
        exported = getattr(module, name)
        if isinstance(exported, type):
            copyreg.pickle(exported, functools.partial(_reduced, package, name))
        else:
            exported.__module__ = package


def _reduced(package: str, name: str, instance: Any) -> Any:
    """What pickle would store, with `unpickle` in the place of the class."""
    function, arguments, *state = instance.__reduce_ex__(2)
    if function is vars(copyreg)["__newobj__"]:
        return unpickle, (package, name, *arguments[1:]), *state
    if isinstance(instance, BaseException):
        return unpickle, (package, name, *arguments), *state
    return function, arguments, *state


def unpickle(package: str, name: str, *arguments: Any) -> Any:
    """A blank instance of an exported class. Stored pickles call this; programs need not."""
    module = importlib.import_module(package) if package.partition(".")[0] in _PACKAGES else None
    if name not in getattr(module, "__all__", ()):
        raise ImportError(f"{package} exports no {name}; a later release may have it")
    cls = getattr(module, name)
    return cls.__new__(cls, *arguments)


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
