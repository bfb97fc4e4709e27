"""What transformers calls while it loads, saves or dequantizes a model with frozen experts."""

import re
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.modeling_utils import is_fsdp_enabled  # type: ignore[attr-defined]
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import tqdm

from moeconf_kernels.hf.adapters import is_moeconf
from moeconf_kernels.hf.frozen import dense, slots
from moeconf_kernels.hf.frozen.checkpoint import (
    BLOCKS,
    FP8_SCALES,
    SCALES,
    Checkpoint,
    find_sources,
)
from moeconf_kernels.hf.frozen.errors import check_shape
from moeconf_kernels.hf.frozen.experts import read_weights
from moeconf_kernels.hf.frozen.slots import Slot
from moeconf_kernels.hf.frozen.stored import stored_tensors
from moeconf_kernels.packed import PackedExperts

_MOST_WRAPPERS = 4
"""PEFT wraps the experts once for each weight and bias that it adapts."""


class FrozenExpertsQuantizer(HfQuantizer):
    quantization_config: Any

    def __init__(self, quantization_config: Any, **_: Any) -> None:
        # All that transformers loads itself is float, and must be cast to the model's dtype.
        super().__init__(quantization_config, pre_quantized=False)
        self._files: list[str] = []
        self._slots: dict[str, Slot] = {}
        self._dense_shapes: dict[str, tuple[int, ...]] = {}
        self._dense_scales: dict[str, Tensor] = {}

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if is_fsdp_enabled():
            _refuse_sharding("FSDP")
        if is_deepspeed_zero3_enabled():
            _refuse_sharding("DeepSpeed ZeRO-3")
        places = {str(each) for each in device_map.values()} if isinstance(device_map, dict) else ()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "FrozenExpertsConfig cannot offload, but the device_map puts a part of the model "
                "on the CPU or the disk. The packed model must fit on the GPUs."
            )

    def update_tp_plan(self, config: Any) -> Any:
        """The one hook that sees the config before the model is built."""
        if getattr(config, "distributed_config", None) is not None:
            _refuse_sharding("a distributed_config or tp_plan")
        if config._experts_implementation is None:
            config._experts_implementation = self.quantization_config.quant_method
        return config

    update_attn_implementation = update_tp_plan  # later releases call this one

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._files = kwargs["checkpoint_files"]
        if not self._files:
            raise ValueError("FrozenExpertsConfig reads files, and cannot load from a state_dict")
        self._slots = slots.vacate(model, self.quantization_config.format)
        for module in slots.experts_modules(model).values():
            _require_moeconf(module)
        self._dense_shapes = {name: tuple(each.shape) for name, each in model.named_parameters()}
        _expect_unused_keys(model, self._slots)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        if getattr(model, "_tp_size", None):
            _refuse_sharding("a tp_plan")
        for name, shape in self._dense_shapes.items():  # beside a quantizer, transformers may not
            check_shape(name, model.get_parameter(name).shape, shape)
        self._load(model, Checkpoint(self._files))
        for module in slots.experts_modules(model).values():
            module.register_forward_pre_hook(_guard)
        # Without moeconf, transformers stops at this in config.json before it allocates anything.
        model.config.experts_implementation = self.quantization_config.quant_method
        # `prepare_model_for_kbit_training` knows quantizers only by name, and nothing else reads
        # this one. Without it, that would widen the model to float32 and skip the checkpointing.
        model.hqq_quantized = True
        _keep_from_ddp(model, self._slots)

    def _load(self, model: Any, checkpoint: Checkpoint) -> None:
        places = {name: slots.free_room(model, slot) for name, slot in self._slots.items()}
        sources = find_sources(checkpoint, model, [*places, *self._dense_shapes])
        of_experts = [source for source in sources if source.name in places]
        missing = set(places)
        for source in tqdm(of_experts, desc="Packing experts"):
            for name, weight in read_weights(source, places, checkpoint, model).items():
                slots.fill(model, places[name], weight)
                missing.discard(name)
        if missing:
            raise ValueError(f"the checkpoint has no tensors for {min(missing)}")
        for source in sources:
            if source.name in places:
                continue
            if BLOCKS in source.companions:  # transformers has filled it with random values
                raise ValueError(f"{source.name} is in MXFP4, which is read only for the experts")
            if source.is_fp8(checkpoint):
                scales = dense.decode_into_model(source, checkpoint, model)
                if scales is not None:
                    self._dense_scales[source.name] = scales

        # Saving undoes these rules, and must not cut the packed weights up by expert.
        applied = [source.converter for source in of_experts]
        model._weight_conversions = [
            rule for rule in model._weight_conversions if rule not in applied
        ]

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapters are saved
            return model.state_dict(), {}
        return stored_tensors(model.state_dict(), self._dense_scales), {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for name in [name for name, _ in model.named_parameters()]:
            weight = model.get_parameter(name)
            if isinstance(weight, PackedExperts):
                slots.set_frozen(model, name, weight.dequantize(dtype).contiguous())
        del model.config.experts_implementation, model.hqq_quantized
        model._weight_conversions = None  # transformers' defaults, which save as published
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _refuse_sharding(method: str) -> NoReturn:
    raise ValueError(
        f"FrozenExpertsConfig does not work with {method}, since packed experts cannot be "
        "sharded. Use DDP, or a device_map that spreads whole layers over the GPUs."
    )


def _require_moeconf(module: Any) -> None:
    if not is_moeconf(implementation := module.config._experts_implementation):
        raise ValueError(
            f'packed experts need experts_implementation="moeconf", not "{implementation}"'
        )


def _guard(module: Any, _: Any) -> None:
    """`set_experts_implementation` asks no quantizer."""
    if isinstance(module.down_proj, PackedExperts):
        _require_moeconf(module)


def _expect_unused_keys(model: Any, waiting: dict[str, Slot]) -> None:
    """Keep transformers from reporting the tensors that are read here."""
    tails = {re.escape(".".join(name.split(".")[-2:])) for name in waiting}
    endings = [*tails, BLOCKS, SCALES, FP8_SCALES, r"\.scale"]
    known = model._keys_to_ignore_on_load_unexpected
    patterns = [*(known or ()), *(f"{ending}$" for ending in endings)]
    # It was a list in earlier releases.
    model._keys_to_ignore_on_load_unexpected = set(patterns) if isinstance(known, set) else patterns


def _keep_from_ddp(model: Any, packed: dict[str, Slot]) -> None:
    """DDP would broadcast the weights, and skips them only by their names inside PEFT's model."""
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for name in packed:
        module, _, attribute = name.rpartition(".")
        for wrappers in range(_MOST_WRAPPERS + 1):
            wrapped = f"{module}{'.base_layer' * wrappers}.{attribute}"
            ignored |= {wrapped, f"base_model.model.{wrapped}"}
    model._ddp_params_and_buffers_to_ignore = sorted(ignored)
