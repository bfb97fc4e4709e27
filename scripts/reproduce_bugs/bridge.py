"""Megatron Bridge's LoRA, without the models and the data sets that its package would import."""

import importlib.util
import sys

_PACKAGES = ("", ".models", ".models.conversion", ".training", ".training.utils")


def load():
    for package in (f"megatron.bridge{name}" for name in _PACKAGES):
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    importlib.import_module("megatron.bridge.peft.lora")


def add_adapters(model, settings):
    from megatron.bridge.peft.lora import LoRA

    LoRA(dim=4, alpha=4, **settings)(model)


def finalizer(model, of_megatron):
    """What Bridge's own training loop calls once the gradients are in."""
    from megatron.bridge.peft import utils

    if not hasattr(utils, "enable_expert_parallel_grad_sync_in_finalize"):
        return of_megatron
    utils.enable_expert_parallel_grad_sync_in_finalize(model)
    return utils.finalize_model_grads_with_expert_adapter_sync
