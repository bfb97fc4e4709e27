"""Import a trainer from a folder, with stand-ins for packages that its settings do not need."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
import typing
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import typing_extensions


class StandIn(type):
    """Whatever an absent package exports. It serves as a base class, a type and a decorator."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or not _is_stand_in(cls):
            raise AttributeError(name)
        return _stand_in(name)

    def __getitem__(cls, item: object) -> Any:
        return cls

    def __iter__(cls) -> Iterator[Any]:
        return iter(())

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not _is_stand_in(cls):
            return super().__call__(*args, **kwargs)
        is_decorating = len(args) == 1 and callable(args[0]) and not kwargs
        return args[0] if is_decorating else cls


def _stand_in(name: str) -> StandIn:
    return StandIn(name, (), {"__module__": __name__})


def _is_stand_in(cls: type) -> bool:
    """False for a trainer's own class that only derives from one."""
    return cls.__module__ == __name__


class _AbsentModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _stand_in(name))
        return getattr(self, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, absent: Collection[str], present: Collection[str]) -> None:
        self.absent = tuple(f"{package}." for package in absent)
        self.present = tuple(f"{module}." for module in present)

    def find_spec(self, name: str, path: Any, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if not f"{name}.".startswith(self.absent) or f"{name}.".startswith(self.present):
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        # A stand-in keeps the real package's folder, in which the present modules lie.
        if real := importlib.machinery.PathFinder.find_spec(name, path):
            spec.submodule_search_locations = real.submodule_search_locations or []
        return spec

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _AbsentModule(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


@contextlib.contextmanager
def importing_from(
    folder: Path, absent: Collection[str], present: Collection[str] = ()
) -> Iterator[None]:
    """Put `folder` first on the path, and a stand-in in place of each of the `absent` packages.

    The `present` modules are imported although they lie in such a package.
    What was imported stays imported, so one process can ask one version of one trainer.
    """
    with (
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        mock.patch.object(sys, "meta_path", [_Finder(absent, present), *sys.meta_path]),
        mock.patch.object(sys, "dont_write_bytecode", True),
        # Some trainers declare Python 3.12, and need only this of it.
        mock.patch.object(typing, "override", typing_extensions.override, create=True),
    ):
        yield
