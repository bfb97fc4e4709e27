"""The parameters of Megatron's and Transformer Engine's linear layers."""

from typing import Any

from torch import Tensor, nn

from moeconf_kernels.megatron import names
from moeconf_kernels.megatron.notices import CannotFuse

PLAIN = {nn.Parameter, Tensor}


def parameters_of(linears: list[Any], is_grouped: bool, kind: str) -> list[Any]:
    """One for each expert, or none."""
    if is_grouped:
        found = list(map(linears[0]._parameters.get, names.numbered(kind, linears[0].num_gemms)))
    else:
        found = [linear._parameters.get(kind) for linear in linears]
    types = set(map(type, found))
    if types == {type(None)}:
        return []
    if other := types - PLAIN:
        raise CannotFuse(f"an expert's {kind} is a {other.pop().__name__}")
    return found


def accumulates_in_main_grad(linear: Any) -> bool:
    flags = vars(linear)  # Transformer Engine's name, and Megatron's
    return bool(flags.get("fuse_wgrad_accumulation") or flags.get("gradient_accumulation_fusion"))
