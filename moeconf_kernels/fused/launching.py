"""Launching a kernel at little cost to the host, or only compiling it beside others."""

import contextlib
import contextvars
import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from triton.runtime import driver

from moeconf_kernels.fused.tma import Bound, View

TESTED_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")

Listener = Callable[["Shortcut | None", tuple[int, ...], tuple[Any, ...]], None]
"""Takes a launch's shortcut if it has one, its grid and its arguments."""

_listener = contextvars.ContextVar[Listener | None]("listener", default=None)
_rehearsing = contextvars.ContextVar("rehearsing", default=False)
_shortcuts: dict[tuple[object, ...], "Shortcut"] = {}
_KNOBS = triton.knobs.runtime
_MAY_BYPASS = triton.__version__.startswith(TESTED_RELEASES) and not _KNOBS.interpret
_MOST_ENCODINGS = 4096
_SCALARS = frozenset({type(None), int, float})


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
    rehearsing, key, shortcut = _rehearsing.get(), None, None
    if may_bypass() and not rehearsing:
        device = torch._C._cuda_getDevice()
        assumptions = [kernel.fn, device, constants, *options.values()]
        values = _lower(arguments, assumptions)
        key = tuple(assumptions)
        shortcut = _shortcuts.get(key)
    if (listener := _listener.get()) is not None:
        listener(shortcut, full_grid, arguments)
    if shortcut is not None:
        shortcut.launch(full_grid, device, values)
        return
    given = [each.descriptor() if type(each) is Bound else each for each in arguments]
    compiled = kernel.run(
        *given, *constants, grid=full_grid, warmup=rehearsing, enable_fp_fusion=True, **options
    )
    if key is not None and not _needs_scratch(compiled.run):
        pairs = zip(kernel.params, arguments, strict=False)
        assert all(param.do_not_specialize for param, value in pairs if isinstance(value, int))
        _shortcuts[key] = Shortcut(compiled, arguments, constants)


def may_bypass() -> bool:
    """Whether kernels may be launched without Triton. A profiler must hear of each."""
    return _MAY_BYPASS and not getattr(_KNOBS.launch_enter_hook, "calls", True)


@contextlib.contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """Tell `listener` of this thread's launches."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def _lower(arguments: tuple[Any, ...], assumptions: list[object]) -> list[Any]:
    """The arguments with addresses for tensors. It adds all that compiled code assumes of them."""
    values = []
    for argument in arguments:
        kind = type(argument)
        if kind in _SCALARS:
            assumptions.append(kind)
        elif kind is Bound:
            assumptions.append((argument.tensor.dtype, *argument.view.block_shape))
        else:
            dtype, argument = argument.dtype, argument.data_ptr()
            assumptions.append((dtype, "unaligned") if argument % 16 else dtype)
        values.append(argument)
    return values


def _needs_scratch(launcher: Any) -> bool:
    """Triton's own instruments get new memory for each launch."""
    sizes = launcher.global_scratch_size, launcher.profile_scratch_size
    return any(sizes) or getattr(launcher, "gsan_enabled", False)


class Shortcut:
    """A compiled kernel's launcher, without the wrappers that redo the same work every time.

    Each descriptor is encoded once: weights stay where they are, and torch's allocator hands out
    the same blocks again and again.
    """

    def __init__(
        self, compiled: Any, arguments: tuple[Any, ...], constants: tuple[object, ...]
    ) -> None:
        self.compiled, self.constants = compiled, constants
        self.get_stream = driver.active.get_current_stream
        self.call_driver, self.formats = compiled.run.launch, {}
        if places := [place for place, each in enumerate(arguments) if type(each) is Bound]:
            self.call_driver = inspect.getclosurevars(self.call_driver).nonlocals["launcher"]
            pairs = zip(places, compiled.metadata.tensordesc_meta, strict=True)
            self.formats = dict(sorted(pairs, reverse=True))  # each grows into several values
        self.encodings: dict[tuple[int, int, int], tuple[list[Any], View]] = {}
        self.header, self.takes_a_tuple = _header_of(compiled)

    def launch(self, grid: tuple[int, ...], device: int, values: list[Any]) -> None:
        for place in self.formats:
            view, tensor = bound = values[place]
            key = place, id(view), tensor.data_ptr()
            values[place : place + 1] = (self.encodings.get(key) or self._encode(key, bound))[0]
        values += self.constants
        if self.takes_a_tuple:
            self.call_driver(*grid, self.get_stream(device), *self.header, tuple(values))
        else:
            self.call_driver(*grid, self.get_stream(device), *self.header, *values)

    def _encode(self, key: tuple[int, int, int], bound: Bound) -> tuple[list[Any], View]:
        """The view is kept, so that no other gets its id. The tensor is not."""
        if len(self.encodings) >= _MOST_ENCODINGS:
            self.encodings.clear()
        encode = sys.modules[self.compiled.run.__module__].make_tensordesc_arg
        unused = [None] * (encode.__code__.co_argcount - 2)  # one more from Triton 3.8 on
        found = encode(bound.descriptor(), self.formats[key[0]], *unused), bound.view
        self.encodings[key] = found
        return found


def _header_of(compiled: Any) -> tuple[tuple[object, ...], bool]:
    """What Triton hands the driver between the stream and the kernel's arguments, without hooks,
    and whether those arguments follow as one tuple. Both differ between its releases."""
    calls: list[tuple[object, ...]] = []
    launcher, argument = copy.copy(compiled.run), object()
    launcher.launch = lambda *call: calls.append(call)
    launcher(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, argument)
    *header, last = calls[0][4:]
    return tuple(header), last is not argument


def rehearse(step: Callable[[], object]) -> None:
    """Compile the kernels that `step` would launch, all at once, and run none of them."""

    def compile_all() -> None:
        _rehearsing.set(True)
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            step()

    contextvars.Context().run(compile_all)
