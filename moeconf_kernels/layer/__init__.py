"""The MoE layer that a config describes, on one device or many.

`builder` makes the `MoELayer` of `module` from the router in `routing/` and the experts, which
rest on `memory/`, `state/` and `parallel/`.
"""

from moeconf_kernels.layer.builder import build_moe_layer
from moeconf_kernels.layer.data_parallel import average_expert_gradients, exclude_experts_from_ddp
from moeconf_kernels.layer.module import MoELayer
from moeconf_kernels.layer.old_paths import register_old_paths
from moeconf_kernels.layer.plan import Plan
from moeconf_kernels.layer.routing.router import Statistics

__all__ = [
    "MoELayer",
    "Plan",
    "Statistics",
    "average_expert_gradients",
    "build_moe_layer",
    "exclude_experts_from_ddp",
]

register_old_paths()
