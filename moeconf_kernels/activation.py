"""What stands between an expert's two GEMMs."""

import ast
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn import functional as F

FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
}


@dataclass(frozen=True)
class Activation:
    """An activation that the kernels can fuse. The default is SwiGLU; calling it runs torch."""

    function: str = "silu"
    """One of `FUNCTIONS`."""
    gated: bool = True
    """The input holds a gate and a linear half: `function(gate) * (linear + linear_offset)`."""
    interleaved: bool = False
    """Gate and linear columns alternate, where otherwise all gate columns come first."""
    clamp: float | None = None
    """Cap the gate at this value, and the linear half at plus and minus it."""
    linear_offset: float = 0.0
    """Added to the linear half, after any clamp."""
    tanh_clamp: float | None = None
    """The scale s of a soft clamp, `s * tanh(x / s)`.

    Without a gate it bounds the function's input. With one it bounds the first factor of SiLU's
    `x * sigmoid(x)`, which makes SiTU.
    """
    linear_tanh_clamp: float | None = None
    """The scale of a soft clamp on the linear half."""
    key: str = field(init=False, repr=False, compare=False)
    """All of the above as text, since a torch.library operator takes no objects."""

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"activation {self.function!r} is none of {', '.join(FUNCTIONS)}")
        if not self.gated:
            for name in ("interleaved", "clamp", "linear_offset", "linear_tanh_clamp"):
                if getattr(self, name):
                    raise ValueError(f"{name} applies to gated activations only")
        elif self.tanh_clamp is not None and self.function != "silu":
            raise ValueError(f"with a gate, tanh_clamp needs silu, not {self.function}")
        for name in ("clamp", "tanh_clamp", "linear_tanh_clamp"):
            if (limit := getattr(self, name)) is not None and not 0 < limit < math.inf:
                raise ValueError(f"{name} must be finite and above 0, not {limit}")
        layout = f"{self.function!r}, {self.gated}, {self.interleaved}"
        limits = f"{self.clamp}, {self.linear_offset}, {self.tanh_clamp}, {self.linear_tanh_clamp}"
        object.__setattr__(self, "key", f"{layout}, {limits}")

    @staticmethod
    @functools.cache
    def from_key(key: str) -> "Activation":
        return Activation(*ast.literal_eval(key))

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        function = FUNCTIONS[self.function]
        if not self.gated:
            return function(_soft_clamp(hidden, self.tanh_clamp))
        if self.interleaved:
            gate, linear = hidden[..., 0::2], hidden[..., 1::2]
        else:
            gate, linear = hidden.chunk(2, dim=-1)
        if self.clamp is not None:
            # A value on the limit keeps its gradient, which `clamp` drops from torch 2.14 on.
            gate = gate.masked_fill(gate > self.clamp, self.clamp)
            linear = linear.clamp(-self.clamp, self.clamp).where(linear.abs() > self.clamp, linear)
        linear = _soft_clamp(linear, self.linear_tanh_clamp)
        if self.linear_offset:
            linear = linear + self.linear_offset
        if self.tanh_clamp is None:
            return function(gate) * linear
        return _soft_clamp(gate, self.tanh_clamp) * torch.sigmoid(gate) * linear


ActivationLike = str | Callable[[torch.Tensor], torch.Tensor]
"""An `Activation`, the name of a gated one, or any function of fc1's rows."""


def _soft_clamp(x: torch.Tensor, scale: float | None) -> torch.Tensor:
    if scale is None:
        return x
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (scale * torch.tanh(wide / scale)).to(x.dtype)
