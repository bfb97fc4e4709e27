"""The hooks on the modules whose forward pass the kernels stand in for.

Those that gather or release parameters, and the one by which Transformer Engine finds the modules
of a CUDA graph, look at no values. They are fired around the kernels, as if each module's input
were the experts' rows and its output theirs. Any other hook may want a tensor that the kernels
never make.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import BackwardHook

from moeconf_kernels.megatron.notices import CannotFuse

_HARMLESS = (
    "megatron.core.distributed.",
    "megatron.core.models.common.combined_1f1b_mfsdp_scheduler",
    "megatron_fsdp.",
    "transformer_engine.pytorch.graph",
)


def hooked(modules: Sequence[Any]) -> list[nn.Module]:
    """Those that have hooks. Raises `CannotFuse` unless all are harmless."""
    if (
        torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    ):
        raise CannotFuse("a hook is registered for all modules")
    found = [
        m
        for m in modules
        if m._forward_pre_hooks or m._forward_hooks or m._backward_pre_hooks or m._backward_hooks
    ]
    for m in found:
        for table in (
            m._forward_pre_hooks,
            m._forward_hooks,
            m._backward_pre_hooks,
            m._backward_hooks,
        ):
            for hook in table.values():
                _require_harmless(hook)
    return found


def _require_harmless(hook: Any) -> None:
    while isinstance(hook, functools.partial):
        hook = hook.func
    if not (getattr(hook, "__module__", None) or "").startswith(_HARMLESS):
        name = getattr(hook, "__qualname__", type(hook).__name__)
        raise CannotFuse(f"a module within the experts has the hook {name}")


def call_between_hooks(
    modules: Sequence[nn.Module], compute: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    """As if the calls of `modules` were nested around `compute(x)`."""
    backward_hooks = {}
    for module in modules:
        x = _fire_pre_hooks(module, x)
        if module._backward_hooks or module._backward_pre_hooks:
            tables = module._get_backward_hooks()[0], module._get_backward_pre_hooks()
            backward_hooks[module] = BackwardHook(module, *tables)
            (x,) = backward_hooks[module].setup_input_hook((x,))
    y = compute(x)
    for module in reversed(modules):
        y = _fire_hooks(module, x, y)
        if module in backward_hooks:
            y = backward_hooks[module].setup_output_hook(y)
    return y


def _fire_pre_hooks(module: nn.Module, x: Tensor) -> Tensor:
    for key, hook in list(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            result = hook(module, (x,), {})
            args = result and result[0]
        else:
            args = hook(module, (x,))
        if args is not None:
            x = args[0] if isinstance(args, tuple) else args
    return x


def _fire_hooks(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    for key, hook in list(module._forward_hooks.items()):
        named: tuple[dict[str, Any], ...] = (
            ({},) if key in module._forward_hooks_with_kwargs else ()
        )
        if (result := hook(module, (x,), *named, y)) is not None:
            y = result
    return y
