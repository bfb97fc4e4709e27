"""Choosing a kernel family, and saying why.

`moeconf.model.kernel_families` lists the tuned families. For one called NAME, the package `NAME`
beside this file has `why_not` and loads on any Triton, `NAME.launch` is an `interface.Family`, and
`fp8.NAME` is an FP8 family if the table says that there is one.
"""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import triton
from torch import Tensor

from moeconf.model.kernel_families import TUNED, TunedFamily, name_gpus
from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import hardware
from moeconf_kernels.fused.interface import Family, UnknownFamilyError
from moeconf_kernels.fused.interpreter import INTERPRETED
from moeconf_kernels.fused.launching import TESTED_RELEASES
from moeconf_kernels.fused.portable import launch as portable
from moeconf_kernels.fused.probe import require_agreement
from moeconf_kernels.fused.scattered import AnyMatrices

VARIABLE = "MOECONF_KERNELS"
_NO_TUNED_FAMILY = f"only {name_gpus(TUNED)} has kernels of its own"
_Family = TypeVar("_Family", covariant=True)
_Kernels = TypeVar("_Kernels")


@dataclass(frozen=True)
class Choice(Generic[_Family]):
    name: str
    reason: str
    family: _Family
    unexpected: bool = False
    """The GPU has faster kernels, and the user did not ask to do without them."""


def family_for(weight: AnyMatrices, activation: Activation | None = None) -> Family:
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
    return first if first.family is portable else choose(w2)


def choose(weight: AnyMatrices, activation: Activation | None = None) -> Choice[Family]:
    """`activation` is the one that is fused into this weight's GEMM. Meta tensors will do."""
    if reason := why_only_portable():
        return Choice("portable", reason, portable)
    tuned = TUNED.get(hardware.gpu_of(weight.device).capability)
    if tuned is None:
        return Choice("portable", _NO_TUNED_FAMILY, portable)
    if misfit := _module(tuned.name).why_not(weight, activation):
        return Choice("portable", misfit.reason, portable, misfit.unexpected)
    return _on_this_triton(tuned)


def why_only_portable() -> str | None:
    value = os.environ.get(VARIABLE, "").strip().lower()
    if value not in ("", "auto", "portable"):
        given = os.environ[VARIABLE]
        raise UnknownFamilyError(f"{VARIABLE} must be 'auto' or 'portable', not {given!r}")
    if value == "portable":
        return f"{VARIABLE}=portable is set"
    return "Triton's interpreter runs no others" if INTERPRETED else None


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"moeconf_kernels.fused.{name}")


@functools.cache
def _on_this_triton(tuned: TunedFamily) -> Choice[Family]:
    return if_it_works(tuned, f"{tuned.name}.launch", portable, require_agreement)


def if_it_works(
    tuned: TunedFamily,
    module: str,
    trusted: _Kernels,
    compare: Callable[[_Kernels, _Kernels], None],
) -> Choice[_Kernels]:
    """Gluon still changes between releases, so on an untested one the kernels are tried first."""
    release = f"Triton {triton.__version__}"
    try:
        family = _module(module)
        if triton.__version__.startswith(TESTED_RELEASES):
            reason = f"the GPU is a {tuned.generation}, and {release} is tested"
            return Choice(tuned.name, reason, family)
        compare(family, trusted)
    except torch.OutOfMemoryError:
        raise  # it says nothing about the kernels, so the next call tries again
    except Exception as error:
        while isinstance(error.__cause__, Exception):  # Triton wraps it once for each call
            error = error.__cause__
        detail = str(error).strip().rpartition("\n")[2]
        cause = f"{type(error).__name__}: {detail}"
        reason = f"the {tuned.generation} kernels fail under {release} ({cause})"
        return Choice("portable", reason, trusted, True)
    reason = f"{release} is untested, but these kernels passed a check on a small problem"
    return Choice(tuned.name, reason, family)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"moeconf runs its portable kernels, which are slower on this GPU: {reason}. "
        f"Set {VARIABLE}=portable to choose them without this warning.",
        stacklevel=2,
    )
