"""Choosing a kernel family, and saying why."""

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
import triton
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import hardware, hopper, tma
from moeconf_kernels.fused.interface import Family, UnknownFamilyError
from moeconf_kernels.fused.interpreter import INTERPRETED
from moeconf_kernels.fused.launching import TESTED_RELEASES
from moeconf_kernels.fused.portable import launch as portable
from moeconf_kernels.fused.probe import require_agreement
from moeconf_kernels.fused.scattered import Matrices

VARIABLE = "MOECONF_KERNELS"
_Family = TypeVar("_Family", covariant=True)
_Kernels = TypeVar("_Kernels")


@dataclass(frozen=True)
class Choice(Generic[_Family]):
    name: str
    reason: str
    family: _Family
    unexpected: bool = False
    """The GPU has faster kernels, and the user did not ask to do without them."""


def family_for(weight: Matrices, activation: Activation | None = None) -> Family:
    """The family for one weight's GEMMs."""
    return announced(choose(weight, activation))


def announced(choice: Choice[_Kernels]) -> _Kernels:
    """Its family. It warns, once for each cause, of a slow choice."""
    if choice.unexpected:
        _warn_once(choice.reason)
    return choice.family


def choose_for_experts(w1: Tensor, w2: Tensor, activation: Activation | None) -> Choice[Family]:
    """The slower choice, where the two weights get different ones."""
    first = choose(w1, activation)
    return choose(w2) if first.name == "hopper" else first


def choose(weight: Matrices, activation: Activation | None = None) -> Choice[Family]:
    """`activation` is the one that is fused into this weight's GEMM. Meta tensors will do."""
    if reason := why_only_portable():
        return Choice("portable", reason, portable)
    if not hardware.gpu_of(weight.device).has_wgmma:
        return Choice("portable", "the Hopper kernels need a GPU with wgmma (sm_90)", portable)
    if weight.itemsize != 2:
        reason = "the Hopper kernels need bfloat16 or float16, from the weights or from autocast"
        return Choice("portable", reason, portable)
    _, columns, depth = weight.shape
    for size in columns // 2 if activation and activation.gated else columns, depth:
        if size % hopper.BLOCK:
            reason = f"the hidden and intermediate sizes must be multiples of {hopper.BLOCK}"
            return Choice(
                "portable", f"{reason} for the Hopper kernels, not {size}", portable, True
            )
    if not tma.can_address(weight):
        reason = f"TMA needs contiguous rows or columns at multiples of {tma.ALIGNMENT} bytes"
        return Choice("portable", f"{reason}, which the weights do not have", portable, True)
    return _hopper_on_this_triton()


def why_only_portable() -> str | None:
    value = os.environ.get(VARIABLE, "").strip().lower()
    if value not in ("", "auto", "portable"):
        given = os.environ[VARIABLE]
        raise UnknownFamilyError(f"{VARIABLE} must be 'auto' or 'portable', not {given!r}")
    if value == "portable":
        return f"{VARIABLE}=portable is set"
    return "Triton's interpreter runs no others" if INTERPRETED else None


@functools.cache
def _hopper_on_this_triton() -> Choice[Family]:
    return hopper_if_it_works(_load_hopper, portable, require_agreement)


def _load_hopper() -> Family:
    from moeconf_kernels.fused.hopper import launch

    return launch


def hopper_if_it_works(
    load: Callable[[], _Kernels], trusted: _Kernels, compare: Callable[[_Kernels, _Kernels], None]
) -> Choice[_Kernels]:
    """Gluon still changes between releases, so on an untested one the kernels are tried first."""
    release = f"Triton {triton.__version__}"
    try:
        family = load()
        if triton.__version__.startswith(TESTED_RELEASES):
            return Choice("hopper", f"the GPU has TMA and wgmma, and {release} is tested", family)
        compare(family, trusted)
    except torch.OutOfMemoryError:
        raise  # it says nothing about the kernels, so the next call tries again
    except Exception as error:
        while isinstance(error.__cause__, Exception):  # Triton wraps it once for each call
            error = error.__cause__
        detail = str(error).strip().rpartition("\n")[2]
        reason = f"the Hopper kernels fail under {release} ({type(error).__name__}: {detail})"
        return Choice("portable", reason, trusted, True)
    reason = f"{release} is untested, but these kernels passed a check on a small problem"
    return Choice("hopper", reason, family)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"moeconf runs its portable kernels, which are slower on this GPU: {reason}. "
        f"Set {VARIABLE}=portable to choose them without this warning.",
        stacklevel=2,
    )
