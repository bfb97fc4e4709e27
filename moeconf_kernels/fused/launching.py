"""Launching a kernel at little cost to the host, or only compiling it beside others."""

import contextvars
import copy
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from triton.runtime import driver

from moeconf_kernels.fused.tma import Bound, View

TESTED_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")

_rehearsing = contextvars.ContextVar("rehearsing", default=False)
_shortcuts: dict[tuple[object, ...], "_Shortcut"] = {}
_KNOBS = triton.knobs.runtime
_MAY_BYPASS = triton.__version__.startswith(TESTED_RELEASES) and not _KNOBS.interpret
_MOST_ENCODINGS = 4096


def launch(
    kernel: triton.JITFunction,
    grid: int | tuple[int, int],
    arguments: tuple[Any, ...],
    constants: tuple[object, ...],
    **options: int,
) -> None:
    """`kernel[grid](*arguments, *constants, **options)`.

    Triton takes longer to find a call's compiled kernel than to launch it, so it is asked only
    once, unless a profiler listens. `arguments` are tensors, bound views, None, floats, and
    32-bit integers that the kernel lists in `do_not_specialize`.
    """
    full_grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1)
    rehearsing, key = _rehearsing.get(), None
    if _MAY_BYPASS and not (rehearsing or getattr(_KNOBS.launch_enter_hook, "calls", True)):
        device = torch._C._cuda_getDevice()
        values, assumptions = _lower(arguments)
        key = (kernel.fn, device, constants, *options.values(), *assumptions)
        if (shortcut := _shortcuts.get(key)) is not None:
            shortcut.launch(full_grid, device, values, constants)
            return
    given = [each.descriptor() if type(each) is Bound else each for each in arguments]
    compiled = kernel.run(
        *given, *constants, grid=full_grid, warmup=rehearsing, enable_fp_fusion=True, **options
    )
    if key is not None:
        pairs = zip(kernel.params, arguments, strict=False)
        assert all(param.do_not_specialize for param, value in pairs if isinstance(value, int))
        _shortcuts[key] = _Shortcut(compiled, arguments)


def _lower(arguments: tuple[Any, ...]) -> tuple[list[Any], list[object]]:
    """The arguments with addresses for tensors, and all that compiled code assumes about them."""
    values = list(arguments)
    assumptions: list[object] = [*map(type, arguments)]
    for place, argument in enumerate(arguments):
        if (kind := assumptions[place]) is Bound:
            assumptions[place] = argument.tensor.dtype, *argument.view.block_shape
        elif argument is not None and kind is not int and kind is not float:
            values[place] = address = argument.data_ptr()
            assumptions[place] = argument.dtype, address % 16 == 0
    return values, assumptions


class _Shortcut:
    """A compiled kernel's launcher, without the wrapper that encodes each descriptor every time.

    Weights stay where they are, and torch's allocator hands out the same blocks again and again.
    """

    def __init__(self, compiled: Any, arguments: tuple[Any, ...]) -> None:
        self.compiled, self.run = compiled, copy.copy(compiled.run)
        self.header = compiled.function, compiled.packed_metadata, None, None, None  # no hooks
        self.get_stream = driver.active.get_current_stream
        places = [place for place, each in enumerate(arguments) if type(each) is Bound]
        self.formats = {}
        if places:
            self.run.launch = inspect.getclosurevars(self.run.launch).nonlocals["launcher"]
            pairs = zip(places, compiled.metadata.tensordesc_meta, strict=True)
            self.formats = dict(sorted(pairs, reverse=True))  # each grows into several values
        self.encodings: dict[tuple[int, int, int], tuple[list[Any], View]] = {}

    def launch(
        self, grid: tuple[int, ...], device: int, values: list[Any], constants: tuple[object, ...]
    ) -> None:
        for place in self.formats:
            bound = values[place]
            key = place, id(bound.view), bound.tensor.data_ptr()
            values[place : place + 1] = (self.encodings.get(key) or self._encode(key, bound))[0]
        self.run(*grid, self.get_stream(device), *self.header, *values, *constants)

    def _encode(self, key: tuple[int, int, int], bound: Bound) -> tuple[list[Any], View]:
        """The view is kept, so that no other gets its id. The tensor is not."""
        if len(self.encodings) >= _MOST_ENCODINGS:
            self.encodings.clear()
        encode = sys.modules[self.run.__module__].make_tensordesc_arg
        unused = [None] * (encode.__code__.co_argcount - 2)  # one more from Triton 3.8 on
        found = encode(bound.descriptor(), self.formats[key[0]], *unused), bound.view
        self.encodings[key] = found
        return found


def rehearse(step: Callable[[], object]) -> None:
    """Compile the kernels that `step` would launch, all at once, and run none of them."""

    def compile_all() -> None:
        _rehearsing.set(True)
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            step()

    contextvars.Context().run(compile_all)
