"""Whether the installed PEFT adds to a weight what `factors` says, and does nothing else.

A probe shows the first. It cannot show the second, since it sets no option that a later release
brings. But such an option has to be read, so PEFT's code may use only the names that it has so far.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from moeconf_kernels.peft_lora.factors import lora_or_obstacle, unmerged_adapters

_METHODS = ("_activate_lora", "get_delta_factors", "get_delta_weight", "get_param")
_KNOWN_NAMES = """
    ALLOWED_COMPUTE_DTYPES Linear UPCAST_DTYPES ValueError _LoraFactorsProxy _LoraParameterProxy
    __class__ __name__ _activate_lora _check_forward_args _did_swap_in_out_features
    _remove_parametrizations active_adapters any base_layer cached device disable_adapters dtype
    einsum get_base_layer get_delta_factors get_delta_weight get_param getattr len lora_A lora_B
    merged mul_ nn num_experts original parameter_name parametrizations parametrize permute pop
    register_parametrization requires_grad requires_grad_ reshape scaling shape to torch transpose
    unmerge utils weight
"""
"""The attributes and globals in `forward` and those methods, from PEFT 0.17 to 0.22."""


@torch.compiler.assume_constant_result
def is_known(wrapper_class: type, own_forward: Callable[..., Any]) -> bool:
    """A method that another library replaces later makes for a new verdict."""
    return _verify(own_forward, *[getattr(wrapper_class, name, None) for name in _METHODS])


@functools.cache
def _verify(*methods: Callable[..., Any] | None) -> bool:
    try:
        if not all(_reads_nothing_new(method) for method in methods if method is not None):
            return False
        # A new thread is free of the caller's grad mode, default device and fake tensors.
        with ThreadPoolExecutor(1) as thread, torch.random.fork_rng(devices=[]):
            return all(thread.map(_agrees, (False, True)))
    except Exception:  # whatever has changed this much runs as it is
        return False


def _reads_nothing_new(method: Callable[..., Any]) -> bool:
    if method.__globals__["__name__"] == "contextlib":
        method = inspect.unwrap(method, stop=inspect.isgeneratorfunction)
    # Unlike `__module__`, the globals are not copied onto a wrapper.
    is_pefts = method.__globals__["__name__"].startswith("peft.")
    return is_pefts and _names_in(method.__code__) <= set(_KNOWN_NAMES.split())


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)


class _ShowsItsWeight(nn.Module):
    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        self.stacked = nn.Parameter(torch.zeros(3, 4, 5, dtype=torch.float32, device="cpu"))

    def forward(self, x: Tensor) -> Tensor:
        return self.stacked


def _agrees(is_transposed: bool) -> bool:
    import peft

    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=[], target_parameters=["experts.stacked"]
    )
    model = nn.ModuleDict({"experts": _ShowsItsWeight(is_transposed)})
    with warnings.catch_warnings(action="ignore"):  # PEFT 0.18 warns of every class of experts
        peft.inject_adapter_in_model(config, model)
    wrapper = model["experts"]
    for parameter in wrapper.parameters():
        if parameter.requires_grad:
            parameter.data.random_(-4, 5)
    flat = lora_or_obstacle(wrapper, unmerged_adapters(wrapper), is_transposed=False)
    if isinstance(flat, str):
        return False
    lora = flat.stacked()
    # Small integers keep every sum exact, whatever precision GEMMs are set to.
    found, expected = wrapper(torch.zeros(1, device="cpu")), lora.scale * lora.b @ lora.a
    return torch.equal(found, expected)
