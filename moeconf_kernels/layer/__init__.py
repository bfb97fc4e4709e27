"""The MoE layer that a config describes, on one device or many."""

from moeconf_kernels.layer.builder import build_moe_layer
from moeconf_kernels.layer.data_parallel import average_expert_gradients, exclude_experts_from_ddp
from moeconf_kernels.layer.module import MoELayer
from moeconf_kernels.layer.plan import Plan
from moeconf_kernels.layer.router import Statistics

__all__ = [
    "MoELayer",
    "Plan",
    "Statistics",
    "average_expert_gradients",
    "build_moe_layer",
    "exclude_experts_from_ddp",
]
