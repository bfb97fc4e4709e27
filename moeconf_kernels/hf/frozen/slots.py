"""Take the experts' weights out of a model before it loads, and put packed ones in afterwards."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moeconf_kernels.hf.forward import first_weight, unknown_feature
from moeconf_kernels.hf.frozen.errors import naming
from moeconf_kernels.packed import FormatName, PackedExperts, pack_experts

_ROOM = "_room"


class Slot(NamedTuple):
    """One of a model's stacked weights, while it waits for its values."""

    name: str
    shape: tuple[int, ...]
    """[experts, out, in]"""
    is_transposed: bool
    """The model holds it as [experts, in, out]."""
    dtype: torch.dtype
    format: FormatName
    device: torch.device = torch.device("meta")


def vacate(model: Any, format: FormatName) -> dict[str, Slot]:
    """Leave a buffer of the packed size for each weight, which transformers does not load.

    A `device_map` counts it and puts it on the weight's device.
    """
    slots = {}
    for prefix, module in experts_modules(model).items():
        if feature := unknown_feature(module):
            raise ValueError(f"{prefix} cannot be packed: the kernels do not implement {feature}")
        for attribute in first_weight(module), "down_proj":
            name, weight = f"{prefix}.{attribute}", getattr(module, attribute).detach()
            matrices = weight.mT if module.is_transposed else weight
            with naming(name):
                size = pack_experts(matrices, format).nbytes
            slots[name] = Slot(
                name, tuple(matrices.shape), module.is_transposed, weight.dtype, format
            )
            # It keeps its place in the order of the parameters, by which PEFT names the adapters.
            module.register_parameter(attribute, None)
            vars(module)[attribute] = weight  # on the meta device, for `_init_weights` to find
            room = torch.empty(size, dtype=torch.uint8, device="meta")
            module.register_buffer(attribute + _ROOM, room, persistent=False)
    if not slots:
        raise ValueError(
            f"{type(model).__name__} has no experts that use transformers' experts interface, so "
            "FrozenExpertsConfig has nothing to pack"
        )
    return slots


def experts_modules(model: nn.Module) -> dict[str, Any]:
    # The interface sets that attribute.
    return {name: each for name, each in model.named_modules() if hasattr(each, "is_concatenated")}


def free_room(model: nn.Module, slot: Slot) -> Slot:
    """The slot, with the device that its buffer was given."""
    module, attribute = _place_of(model, slot.name)
    device = module.get_buffer(attribute + _ROOM).device
    delattr(module, attribute + _ROOM)
    return slot._replace(device=device)


def fill(model: nn.Module, slot: Slot, weight: PackedExperts) -> None:
    set_frozen(model, slot.name, weight.mT if slot.is_transposed else weight)


def set_frozen(model: nn.Module, name: str, weight: Tensor) -> None:
    parameter: Any = nn.Parameter(weight, requires_grad=False)
    parameter._is_hf_initialized = True
    setattr(*_place_of(model, name), parameter)


def _place_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    prefix, _, attribute = name.rpartition(".")
    return model.get_submodule(prefix), attribute
