"""Gluon, under one set of names for Triton 3.6 to 3.9. No other module imports it."""

import atexit
from typing import Any

from triton._C.libtriton import ir
from triton._C.libtriton.gluon_ir import GluonOpBuilder
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "TensorDescriptor",
    "async_copy",
    "async_load",
    "fence_async_shared",
    "gl",
    "gluon",
    "mbarrier",
    "reinterpret",
    "sync_warps",
    "tma",
    "tma_add",
    "tma_load",
    "tma_store",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

# Renamed in 3.7.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier

# Renamed in 3.8. The old names raise from 3.9 on.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

# Public from 3.9 on. From 3.8 on it must keep the number of bytes.
_Shared = gl.shared_memory_descriptor
reinterpret = getattr(_Shared, "reinterpret", None) or _Shared._reinterpret


@builtin
def _tma_add(target: Any, at: Any, source: Any, _semantic: Any = None) -> None:
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, target.handle, at, source.handle)


# Public from 3.8 on. Before that, only the builder has it.
tma_add = getattr(tma, "async_atomic_add", _tma_add)


def _drop_builder_methods() -> None:
    """Once any Gluon kernel has reshaped a tensor, this class outlives the interpreter, and
    nanobind prints a page about the default arguments of its methods having leaked."""
    for name in [name for name in vars(GluonOpBuilder) if not name.startswith("_")]:
        delattr(GluonOpBuilder, name)


if type(GluonOpBuilder).__module__ == "nanobind":
    atexit.register(_drop_builder_methods)
