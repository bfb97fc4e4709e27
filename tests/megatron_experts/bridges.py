"""A Hugging Face checkpoint through Megatron Bridge or mcore-bridge, a training step, and back.

Both patch Megatron as they are imported, so `round_trips` is for a process of its own.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import transformers

from tests.megatron_experts.with_transformer_engine import (
    GRADIENT_DESCENT,
    jobs,
    make_tokens,
    one_rank,
)

# They serve downloads, data sets and quantization, and not the conversion.
HEAVY_PACKAGES = ("datasets", "modelopt", "modelscope")
RANK = 8


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Last in `sys.meta_path`, so it stands in only for what is not installed."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in HEAVY_PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = _stub


def _stub(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {}) if name[0].isupper() else mock.Mock(return_value=False)


def import_bridge():
    """The `__init__` of these packages would import every model that they know."""
    for package in "megatron.bridge", "megatron.bridge.models":
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(
                importlib.util.find_spec(package)
            )
    importlib.import_module("megatron.bridge.models.qwen.qwen3_moe_bridge")


class MegatronBridge:
    """As verl and NeMo-RL use it."""

    def __init__(self, checkpoint, with_lora):
        import_bridge()
        from megatron.bridge.models.conversion.auto_bridge import AutoBridge
        from megatron.bridge.peft.lora import LoRA

        self.bridge = AutoBridge.from_hf_pretrained(checkpoint)
        provider = self.bridge.to_megatron_provider()
        provider.gradient_accumulation_fusion = False  # the output layer would need Apex
        provider.finalize()
        if with_lora:
            provider.register_pre_wrap_hook(LoRA(dim=RANK, alpha=RANK))
        (self.model,) = provider.provide_distributed_model(wrap_with_ddp=False)

    def export(self):
        """With the adapters merged."""
        return self.bridge.export_hf_weights([self.model], show_progress=False)


class McoreBridge:
    """As ms-swift uses it."""

    def __init__(self, checkpoint, with_lora):
        import peft
        from mcore_bridge import ModelConfig, get_mcore_model, hf_to_mcore_config
        from megatron.core.transformer.module import Float16Module

        settings = hf_to_mcore_config(transformers.AutoConfig.from_pretrained(checkpoint))
        config = ModelConfig(**settings | jobs.BF16, gradient_accumulation_fusion=False)
        (self.gpt,) = get_mcore_model(config)
        self.bridge = config.bridge
        self.bridge.load_weights([self.gpt], str(checkpoint))
        if with_lora:
            targets = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
            lora = peft.LoraConfig(r=RANK, lora_alpha=4 * RANK, target_modules=targets)
            peft.get_peft_model(self.gpt, lora)
        self.model = Float16Module(config, self.gpt.cuda())

    def export(self):
        """With the adapters merged."""
        from mcore_bridge import LoraParallelLinear

        for module in self.gpt.modules():
            if isinstance(module, LoraParallelLinear):
                module.merge()
        return self.bridge.export_weights([self.gpt])


BRIDGES = {"megatron.bridge": MegatronBridge, "mcore_bridge": McoreBridge}


class RoundTrip(NamedTuple):
    loss: float
    fused_layers: list[int]
    warnings: list[str]
    weights: dict[str, torch.Tensor]


def round_trip(bridge, checkpoint, with_lora, fused):
    jobs.start_afresh(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with jobs.registered(fused):
            loaded = bridge(checkpoint, with_lora)
        job = jobs.Job(jobs.in_ddp(loaded.model), **GRADIENT_DESCENT | {"lr": 2e3})
        fused_layers = jobs.watch_fused_layers(job.model)
        loss = job.step(make_tokens(0))
    ours = [str(each.message) for each in caught if "moeconf" in str(each.message)]
    weights = {name: tensor.detach().cpu() for name, tensor in loaded.export()}
    return RoundTrip(loss, fused_layers, ours, weights)


def round_trips(package, checkpoint, folder):
    """Saves them in `folder`, by whether they have a LoRA and whether they are registered."""
    sys.meta_path.append(Stubs())
    for _ in one_rank(folder):
        trips = {
            (with_lora, fused): round_trip(BRIDGES[package], checkpoint, with_lora, fused)
            for with_lora in (False, True)
            for fused in (False, True)
        }
    torch.save(trips, folder / "round_trips")
