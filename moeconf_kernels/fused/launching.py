"""Launching a kernel at little cost to the host, or only compiling it beside others."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from torch import Tensor
from triton.runtime import driver

TESTED_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")

_rehearsing = contextvars.ContextVar("rehearsing", default=False)
_compiled: dict[tuple[object, ...], Any] = {}
_KNOBS = triton.knobs.runtime
_MAY_BYPASS = triton.__version__.startswith(TESTED_RELEASES) and not _KNOBS.interpret


def launch(
    kernel: triton.JITFunction,
    grid: int | tuple[int, int],
    arguments: tuple[Any, ...],
    constants: tuple[object, ...],
    **options: int,
) -> None:
    """`kernel[grid](*arguments, *constants, **options)`.

    Triton takes longer to find a call's compiled kernel than to launch it, so it is asked only
    once, unless a profiler listens. `arguments` are tensors, TMA descriptors, None, and 32-bit
    integers that the kernel lists in `do_not_specialize`.
    """
    full_grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1)
    rehearsing, key = _rehearsing.get(), None
    if _MAY_BYPASS and not (rehearsing or getattr(_KNOBS.launch_enter_hook, "calls", True)):
        active = driver.active
        device = active.get_current_device()
        values, assumptions = _lower(arguments)
        key = (kernel.fn, device, constants, *options.values(), *assumptions)
        if (found := _compiled.get(key)) is not None:
            stream, no_hooks = active.get_current_stream(device), (None, None, None)
            header = stream, found.function, found.packed_metadata, *no_hooks
            found.run(*full_grid, *header, *values, *constants)
            return
    compiled = kernel.run(
        *arguments, *constants, grid=full_grid, warmup=rehearsing, enable_fp_fusion=True, **options
    )
    if key is not None:
        pairs = zip(kernel.params, arguments, strict=False)
        assert all(param.do_not_specialize for param, value in pairs if isinstance(value, int))
        _compiled[key] = compiled


def _lower(arguments: tuple[Any, ...]) -> tuple[list[Any], list[object]]:
    """The arguments with addresses for tensors, and all that compiled code assumes about them."""
    values: list[Any] = []
    assumptions: list[object] = []
    for argument in arguments:
        if argument is None or type(argument) is int:
            assumptions.append(type(argument))
        elif isinstance(argument, Tensor):
            dtype, argument = argument.dtype, argument.data_ptr()
            assumptions.append((dtype, argument % 16 == 0))
        else:
            assumptions.append((argument.base.dtype, *argument.block_shape))
        values.append(argument)
    return values, assumptions


def rehearse(step: Callable[[], object]) -> None:
    """Compile the kernels that `step` would launch, all at once, and run none of them."""

    def compile_all() -> None:
        _rehearsing.set(True)
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            step()

    contextvars.Context().run(compile_all)
