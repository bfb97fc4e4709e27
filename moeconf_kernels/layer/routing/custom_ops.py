"""Functions that `torch.compile` must call without tracing them."""

from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def custom_op_when_compiled(
    function: Callable[_Arguments, _Result],
    fake: Callable[..., _Result],
    mutates: Sequence[str] = (),
) -> Callable[_Arguments, _Result]:
    """An operator in compiled code, and a plain call elsewhere, which costs the host far less."""
    name = f"moeconf::{function.__name__.lstrip('_')}"
    operator = torch.library.custom_op(name, function, mutates_args=mutates)
    operator.register_fake(fake)

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return (operator if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call
