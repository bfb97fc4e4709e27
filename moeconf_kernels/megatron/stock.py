"""Whether the modules under an MoE layer's experts are still as Megatron built them.

It is asked in every forward pass, since trainers add adapters and patches to a finished model.
Whatever is in the way raises `CannotFuse`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from moeconf_kernels.megatron.notices import CannotFuse

_EXPERTS = "megatron.core.transformer.moe.experts"
_LOCAL = "megatron.core.tensor_parallel.layers"
_TE = "megatron.core.extensions.transformer_engine"
_GROUPED = (_EXPERTS, "TEGroupedMLP")
_SEQUENTIAL = (_EXPERTS, "SequentialMLP")
_MLP = {("megatron.core.transformer.mlp", "MLP")}
_GROUPED_LINEARS = {
    "linear_fc1": {(_TE, "TEColumnParallelGroupedLinear")},
    "linear_fc2": {(_TE, "TERowParallelGroupedLinear")},
}
_SINGLE_LINEARS = {
    "linear_fc1": {(_LOCAL, "ColumnParallelLinear"), (_TE, "TEColumnParallelLinear")},
    "linear_fc2": {(_LOCAL, "RowParallelLinear"), (_TE, "TERowParallelLinear")},
}

_METHODS = frozenset(
    {
        *("__call__", "_call_impl", "__getattr__", "forward"),
        *("_unfused_forward", "_fused_forward", "bias_act_func", "_apply_bias", "_forward_impl"),
        *("prepare_forward", "_get_weight_tensors", "_get_bias_tensors"),
        *("_get_weight_and_bias_tensors", "_get_quantizers", "_get_weight_quantizers"),
        *("base_linear_forward", "adapter_forward", "_forward_per_expert"),
        "_forward_grouped_projection",
    }
)
"""Those that the kernels stand in for, in any of these classes and releases."""
_DECORATORS = ("torch.", "megatron.core.", "transformer_engine.")


class Adapter(NamedTuple):
    """It adds `scale * b(a(x))` to a linear layer's output."""

    a: Any
    b: Any
    scale: float


class Unwrapped(NamedTuple):
    """What is inside a trainer's wrapper around a grouped linear layer."""

    base: Any
    adapter: Adapter | None
    """None while it is disabled or merged."""
    called: list[nn.Module]
    """The modules that the wrapper would call, in that order."""


class Modules(NamedTuple):
    """What Megatron's forward pass would call."""

    fc1: list[Any]
    """The one grouped layer, or a layer for each expert."""
    fc2: list[Any]
    is_grouped: bool
    all: list[nn.Module]
    """With the experts' MLPs, activations and paddings, in the order of their calls."""
    adapters: list[Adapter | None]
    """Of fc1 and of fc2."""


def stock_modules(experts: Any, unwrap: Callable[[Any, Any], Unwrapped | None]) -> Modules:
    """`unwrap` takes a grouped linear layer and the config, and knows the adapters' wrappers."""
    kind = identity(type(experts))
    if kind not in (_GROUPED, _SEQUENTIAL):
        raise CannotFuse(f"the experts are {type(experts).__name__}")
    _require_own_methods(type(experts))
    _require_no_patch(experts, _METHODS - {"forward"})  # that one is ours
    if kind == _GROUPED:
        mlps, linears, modules = [experts], _GROUPED_LINEARS, list(experts._modules.values())
    else:
        mlps, linears = list(experts.local_experts), _SINGLE_LINEARS
        require_stock("an expert", mlps, _MLP)
        modules = [module for mlp in mlps for module in (mlp, *mlp._modules.values())]
    found, adapters = [], []
    for name, classes in linears.items():
        layers = [mlp._modules.get(name) for mlp in mlps]
        inside = unwrap(layers[0], experts.config) if kind == _GROUPED else None
        if inside is not None:
            after_wrapper = modules.index(layers[0]) + 1
            modules[after_wrapper:after_wrapper] = inside.called
            layers = [inside.base]
        require_stock(name, layers, classes)
        found.append(layers)
        adapters.append(None if inside is None else inside.adapter)
    _require_own_activation(mlps, experts.config)
    return Modules(found[0], found[1], kind == _GROUPED, modules, adapters)


def identity(cls: type) -> tuple[str, str]:
    """A subclass may compute anything, and Transformer Engine's classes may not be importable."""
    return cls.__module__, cls.__name__


def require_stock(role: str, modules: Sequence[Any], classes: set[tuple[str, str]]) -> None:
    for cls in set(map(type, modules)):
        if identity(cls) not in classes:
            raise CannotFuse(f"{role} is {cls.__module__}.{cls.__name__}")
        _require_own_methods(cls)
    for module in modules:
        _require_no_patch(module, _METHODS)


def _require_no_patch(module: nn.Module, methods: frozenset[str]) -> None:
    if not vars(module).keys().isdisjoint(methods):
        raise CannotFuse(f"{type(module).__name__}.{min(methods & vars(module).keys())} is patched")


def _require_own_methods(cls: type) -> None:
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        members = vars(base)
        for name in members.keys() & _METHODS:
            if not is_written_in(base, name, members[name]):
                raise CannotFuse(f"{base.__name__}.{name} is patched")


@functools.lru_cache(maxsize=256)
def is_written_in(cls: type, name: str, method: Any) -> bool:
    """Whether it comes from the class's body, and has only the libraries' own decorators.

    A patch may be older than our import, so there is no original to compare with.
    """
    function = getattr(method, "__func__", method)
    while hasattr(function, "__wrapped__"):
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_DECORATORS):
            return False
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return code is not None and code.co_qualname.split(".")[-2:] == [cls.__name__, name]


def _require_own_activation(mlps: Sequence[Any], config: Any) -> None:
    for function in {mlp.activation_func for mlp in mlps}:
        if config.use_te_activation_func:
            is_own = type(function).__module__.startswith("transformer_engine.")
        else:
            is_own = function is config.activation_func
        if not is_own:
            raise CannotFuse("the experts' activation_func is not the one that the config names")
