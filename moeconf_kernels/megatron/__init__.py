"""The fused experts inside Megatron's own MoE layer.

`registration` gives Megatron's experts the forward pass of `forward`, and leaves their modules as
they are. That pass asks `stock`, `hooks`, `settings` and `te` whether the kernels compute what the
modules would, and runs Megatron's own forward if not. It describes each linear layer as a
`Projection`, which is all that `autograd` and `fp8` know of a module. So an adapter is fused by
accepting its wrapper in `stock`, and carrying its matrices in the `Projection`.

`experts` and `linear` are `FusedExperts`, a module of our own for specs that name it.
`optimizer_state` guards the order of what is loaded. This module loads without Megatron and Triton.
"""

import importlib
from typing import TYPE_CHECKING, Any

from moeconf_kernels.megatron.release import installed_release
from moeconf_kernels.megatron.weight_cache import cache_quantized_weights

if TYPE_CHECKING:
    from moeconf_kernels.megatron.experts import FusedExperts

__all__ = ["FusedExperts", "cache_quantized_weights", "ran_fused", "register_megatron"]


def register_megatron(args: object = None, *, grouped_order: bool = False) -> None:
    """Run the experts of each MoE layer that Megatron builds from now on with the fused kernels.

    The model keeps Megatron's modules, parameters and state. A layer that the kernels cannot
    compute exactly runs Megatron's own forward, with a warning. A second call changes nothing.

    Args:
        args: ignored. slime passes its arguments to `--custom-megatron-init-path`.
        grouped_order: build `FusedExperts` in place of the sequential experts, as moeconf 0.2.0
            did, to open any optimizer state that it saved.
    """
    installed_release()
    from moeconf_kernels.megatron.registration import register

    register(grouped_order)


def ran_fused(model: Any) -> dict[str, bool]:
    """For each MoE layer's experts, by name: whether the kernels ran their last forward pass."""
    return {
        f"{name}.experts".lstrip("."): getattr(module.experts, "ran_fused", False)
        for name, module in model.named_modules()
        if hasattr(module, "token_dispatcher") and hasattr(module, "experts")
    }


def __getattr__(name: str) -> Any:
    if name != "FusedExperts":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    installed_release()
    return importlib.import_module(f"{__name__}.experts").FusedExperts
