"""The `forward` that PEFT's `ParamWrapper` gets. Around any other module, it is PEFT's own."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from moeconf_kernels.peft_lora.factors import lora_of, unmerged_adapters, why_not_plain
from moeconf_kernels.peft_lora.release import is_known


class Target(NamedTuple):
    """A stacked weight of experts that moeconf runs."""

    keyword: str
    """Under which the module's `forward` takes a `LoRA` for it."""
    is_transposed: bool = False
    """Whether it is stored as [experts, in, out]."""
    obstacle: str | None = None
    """Why the module cannot take one now."""


FindTarget = Callable[[Any, str, Tensor], Target | None]
"""Takes a module, the name of one of its parameters, and the tokens."""

_finders: list[FindTarget] = []
_patched: set[type] = set()
_reported: set[str] = set()


def take_adapters(find_target: FindTarget) -> None:
    """From now on, pass PEFT's adapters to the modules in which `find_target` finds a target."""
    if not _finders:
        # PEFT may be imported later, but then its wrappers take in their modules.
        register_module_module_registration_hook(_patch_peft)
    if find_target not in _finders:
        _finders.append(find_target)
    _patch_peft()


def has_own_forward(module: Any) -> bool:
    """Whether this instance runs other code than its class's, which may read the bare weights."""
    if "forward" not in module.__dict__:
        return False
    forward = module.forward
    # For a `device_map`, accelerate wraps it in a function that only moves the arguments.
    hook = getattr(module, "_hf_hook", None)
    only_moves = type(hook).__name__ == "AlignDevicesHook" and not getattr(hook, "offload", True)
    if only_moves and isinstance(forward, functools.partial):
        forward = module._old_forward
    return getattr(forward, "__func__", None) is not type(module).forward


def _patch_peft(*registration: object) -> None:
    wrapper_class = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)
    if wrapper_class is not None and wrapper_class not in _patched:
        _patched.add(wrapper_class)
        wrapper_class.forward = _passing_adapters_on(wrapper_class.forward)


def _passing_adapters_on(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own_forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        target = _target_of(self, x)
        # Adapters chosen row by row are PEFT's to refuse, and the experts take one to a weight.
        if target is None or "adapter_names" in kwargs or target.keyword in kwargs:
            return own_forward(self, x, *args, **kwargs)
        if not is_known(type(self), own_forward):
            _warn_once("moeconf does not know this release of PEFT, or a library has changed it")
        elif names := unmerged_adapters(self):
            obstacle = target.obstacle or why_not_plain(self, names)
            if obstacle is None:
                kwargs[target.keyword] = lora_of(self, names[0], target.is_transposed)
                return self.base_layer(x, *args, **kwargs)
            _warn_once(obstacle)
        return own_forward(self, x, *args, **kwargs)

    return forward


def _target_of(wrapper: Any, x: Tensor) -> Target | None:
    # Only PEFT's own wrappers are certain to pass a keyword on.
    module = wrapper
    while type(module).forward is type(wrapper).forward:
        module = getattr(module, "base_layer", None)
    for find_target in _finders:
        if target := find_target(module, getattr(wrapper, "parameter_name", ""), x):
            return target
    return None


@torch.compiler.assume_constant_result  # so it runs while compiling, and breaks no graph
def _warn_once(obstacle: str) -> None:
    if obstacle not in _reported:
        _reported.add(obstacle)
        warnings.warn(
            "moeconf leaves it to PEFT to add LoRA to a copy of the experts' weights, which takes "
            f"more time and memory: {obstacle}.",
            stacklevel=2,
        )
