"""What the kernels owe Transformer Engine's linear layers when they run in their place."""

import functools
import sys
from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from moeconf_kernels import blockwise
from moeconf_kernels.fused.passes import Wgrad
from moeconf_kernels.megatron.notices import CannotFuse
from moeconf_kernels.megatron.projection import (
    Gradients,
    Projection,
    WeightGradients,
    any_trains,
    at_once,
    bias_gradients,
)


def _base() -> Any:
    """The module that has its base class and imports its global state, or None without it."""
    return sys.modules.get("transformer_engine.pytorch.module.base")


def owns(linear: Any) -> bool:
    return _base() is not None and isinstance(linear, _base().TransformerEngineBaseModule)


def is_in_fp8(config: Any, linears: Sequence[Any]) -> bool:
    """Its layers follow its autocast, whatever the config says."""
    state, debug = _base().FP8GlobalStateManager, getattr(_base(), "TEDebugState", None)
    if debug is not None and debug.debug_enabled:
        raise CannotFuse("Transformer Engine's debug features are on")
    if state.is_fp8_calibration():
        raise CannotFuse("Transformer Engine is calibrating FP8")
    if any(vars(linear).get("te_quant_params") for linear in linears):
        raise CannotFuse("a linear layer has a quantization recipe of its own")
    if not state.is_fp8_enabled():
        return False
    if not config.fp8:
        raise CannotFuse("Transformer Engine's FP8 autocast is on, but the config does not set fp8")
    if not _is_our_recipe(recipe := state.get_fp8_recipe()):
        raise CannotFuse(f"the FP8 kernels lack Transformer Engine's recipe ({recipe})")
    return True


def _is_our_recipe(recipe: Any) -> bool:
    if type(recipe).__name__ != "Float8BlockScaling" or recipe.fp8_format.name != "E4M3":
        return False
    blocks = recipe.x_block_scaling_dim, recipe.w_block_scaling_dim, recipe.grad_block_scaling_dim
    if blocks != (1, 2, 1) or getattr(recipe, "backward_override", None):
        return False
    operands = recipe.fp8_quant_fwd_inp, recipe.fp8_quant_fwd_weight, recipe.fp8_quant_bwd_grad
    ours = blockwise.scales_are_powers_of_two()
    return all(each.power_2_scale == ours and not each.amax_epsilon for each in operands)


def require_untransformed(linear: Any, weights: list[Tensor]) -> None:
    """slime edits Megatron's source, so that its class can hand out fake-quantized weights."""
    method = getattr(type(linear), "_get_weight_tensors", None)
    if method is None or method.__module__.startswith("transformer_engine."):
        return
    # Asking costs as much as the transformation, so a layer that does transform is asked once.
    if vars(linear).get("moeconf_transforms") or not all(
        map(is_, linear._get_weight_tensors(), weights)
    ):
        linear.moeconf_transforms = True
        raise CannotFuse(f"{method.__qualname__} transforms the weights")


def note_forward(linears: Sequence[Any], in_fp8: bool) -> None:
    """Leave the layers as their own forward pass would."""
    for linear in linears:
        if linear.is_first_microbatch:
            # Should its own forward run later in this step, it must neither overwrite `main_grad`
            # nor use the FP8 weights of an earlier step.
            linear.is_first_microbatch = False
            linear._fp8_workspaces.clear()
        if linear.fp8 != in_fp8:  # `_extra_state` comes from this
            linear.init_fp8_metadata(num_gemms=getattr(linear, "num_gemms", 1))


def delays_wgrad(linear: Any) -> bool:
    store = getattr(linear, "wgrad_store", None)
    return store is not None and store.delay_wgrad_compute()


def in_backward_dw(linears: Sequence[Any], projection: Projection, wgrad: Wgrad) -> Gradients:
    """Queue the work in the layers' own stores. Their `backward_dw` does it, and fires DDP's hooks.

    `linears` is the one grouped layer, or a layer for each expert.
    """
    if not any_trains(projection.weights):
        return at_once(projection, wgrad)
    destination = WeightGradients(projection)
    if projection.into_main_grad and not destination.main_grads:
        raise RuntimeError(
            "delayed weight gradients with gradient_accumulation_fusion need a main_grad on the "
            "weight of every expert"
        )
    if isinstance(destination.out, Tensor):
        destination.out.zero_()  # autograd gets these before they are computed
    none: Gradients = [None] * len(projection.biases)
    # With grouped tensors, its `backward_dw` takes no gradients of biases.
    delays_biases = not getattr(linears[0], "use_grouped_tensor", False)

    @functools.cache
    def compute() -> Gradients:
        with torch.no_grad(), torch.cuda.device_of(projection.weights[0]):
            destination.write(wgrad)
            return bias_gradients(projection, wgrad) if delays_biases else none

    def for_all(*_: object) -> tuple[None, Gradients, None]:
        return None, compute(), None

    def for_one(expert: int) -> tuple[Tensor | None, Tensor | None]:
        of_biases = compute()
        return destination.for_autograd[expert], of_biases[expert] if of_biases else None

    if hasattr(linears[0], "num_gemms"):
        linears[0].wgrad_store.put([None, None, destination.for_autograd], for_all)
    else:
        for expert, linear in enumerate(linears):
            linear.wgrad_store.put([expert], for_one)
    return destination.for_autograd + (none if delays_biases else bias_gradients(projection, wgrad))
