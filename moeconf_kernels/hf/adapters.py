"""Which of transformers' experts can take an adapter from PEFT."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from moeconf_kernels.hf.forward import experts_forward, first_weight, why_not_these
from moeconf_kernels.peft_lora import Target, has_own_forward


def find_target(module: Any, parameter_name: str, hidden_states: Tensor) -> Target | None:
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if not hasattr(module, "is_transposed") or not _is_moeconf(implementation):
        return None
    first = first_weight(module)
    if parameter_name not in (first, "down_proj"):
        return None
    keyword = "lora1" if parameter_name == first else "lora2"
    if why_not_these(module, hidden_states, *_stored(module, first, "down_proj")):
        return None  # the experts fall back as a whole, and say so themselves
    if has_own_forward(module) or not _only_dispatches(type(module), implementation):
        return Target(keyword, obstacle="the experts' forward has been replaced")
    return Target(keyword, module.is_transposed)


def _stored(module: Any, *names: str) -> list[Tensor]:
    """Reading a weight that an outer wrapper has parametrized would compute its sum once more."""
    computed = module._modules.get("parametrizations", ())
    return [
        computed[name].original if name in computed else getattr(module, name) for name in names
    ]


@torch.compiler.assume_constant_result
def _is_moeconf(implementation: Any) -> bool:
    return moe.ALL_EXPERTS_FUNCTIONS.get(implementation) is experts_forward


@torch.compiler.assume_constant_result
def _only_dispatches(experts_class: Any, implementation: Any) -> bool:
    return _calls_moeconf(experts_class.forward, implementation)


@functools.cache
def _calls_moeconf(forward: Callable[..., Tensor], implementation: str) -> bool:
    """Whether this is the interface's own `forward`, and that interface holds ours."""
    if getattr(forward, "__globals__", None) is not vars(moe):
        return False
    closure = inspect.getclosurevars(forward).nonlocals
    interface = closure.get("experts_interface", moe.ALL_EXPERTS_FUNCTIONS)
    return interface.get(implementation) is experts_forward
