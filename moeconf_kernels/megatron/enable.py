"""Importing this module registers the fused experts, for trainers that take a module or a file.

It does not import Megatron, but waits for whoever does. Trainers load such a module in their
drivers and rollout servers too, and in workers that have yet to put Megatron on the path.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

if not __package__:
    # ms-swift puts a file's folder on the path, where our modules would hide others.
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]

from moeconf_kernels.megatron import register_megatron

_MEGATRON = "megatron.core"


class _Watcher:
    """A finder for `sys.meta_path`, which leaves the finding to those after it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MEGATRON:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                _register_after(spec.loader)
                return spec
        return None


def _register_after(loader: Any) -> None:
    execute = loader.exec_module

    def execute_and_register(module: ModuleType) -> None:
        execute(module)
        try:
            register_megatron()
        except ImportError as error:  # trainers would take that for a missing Megatron
            raise RuntimeError(f"moeconf cannot be enabled: {error}") from error

    loader.exec_module = execute_and_register


def register_on_import() -> None:
    """Call `register_megatron()` as soon as Megatron has been imported, which may be now."""
    if _MEGATRON in sys.modules:
        register_megatron()
    elif not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


register_on_import()
