"""Launching a kernel, or only compiling it beside others."""

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import triton

_rehearsing = contextvars.ContextVar("rehearsing", default=False)


def launch(kernel: triton.JITFunction, *grid: int) -> Callable[..., object]:
    """`kernel[grid]`, unless this is a rehearsal."""
    return functools.partial(kernel.run, grid=grid, warmup=_rehearsing.get())


def rehearse(step: Callable[[], object]) -> None:
    """Compile the kernels that `step` would launch, all at once, and run none of them."""

    def compile_all() -> None:
        _rehearsing.set(True)
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            step()

    contextvars.Context().run(compile_all)
