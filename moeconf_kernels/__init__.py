"""The MoE layer that a moeconf config describes, and the fused Triton experts behind it."""

import torch

from moeconf import pickling
from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import fused_experts, quantize_experts
from moeconf_kernels.hf import FrozenExpertsConfig, register_transformers
from moeconf_kernels.layer import (
    MoELayer,
    average_expert_gradients,
    build_moe_layer,
    exclude_experts_from_ddp,
)
from moeconf_kernels.lora import LoRA
from moeconf_kernels.megatron import register_megatron
from moeconf_kernels.packed import PackedExperts, pack_experts
from moeconf_kernels.reference import reference_experts

__all__ = [
    "Activation",
    "FrozenExpertsConfig",
    "LoRA",
    "MoELayer",
    "PackedExperts",
    "average_expert_gradients",
    "build_moe_layer",
    "exclude_experts_from_ddp",
    "fused_experts",
    "pack_experts",
    "quantize_experts",
    "reference_experts",
    "register_megatron",
    "register_transformers",
]

pickling.publish(__name__)
torch.serialization.add_safe_globals([PackedExperts])  # by its published name
