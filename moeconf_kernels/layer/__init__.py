"""The MoE layer that a config describes, on one device or many.

`builder` makes the `MoELayer` of `module` from the router in `routing/` and the experts, which
rest on `memory/`, `state/` and `parallel/`.

The layer's parts are exported because pickles name them. Only `build_moe_layer` makes them.
"""

from moeconf import pickling
from moeconf_kernels.layer.activations import OwnActivation
from moeconf_kernels.layer.builder import build_moe_layer
from moeconf_kernels.layer.data_parallel import average_expert_gradients, exclude_experts_from_ddp
from moeconf_kernels.layer.experts import Experts
from moeconf_kernels.layer.latent import LatentNorm, LatentProjections
from moeconf_kernels.layer.memory.recompute import experts_without_activation
from moeconf_kernels.layer.module import MoELayer
from moeconf_kernels.layer.old_pickles import OLD_NAMES
from moeconf_kernels.layer.parallel.groups import Groups
from moeconf_kernels.layer.parallel.share import Share
from moeconf_kernels.layer.plan import Plan
from moeconf_kernels.layer.routing.accumulator import Accumulator
from moeconf_kernels.layer.routing.balancing import RouterLosses
from moeconf_kernels.layer.routing.router import Router, Routing, Statistics
from moeconf_kernels.layer.shared_experts import SharedExperts

__all__ = [
    "Accumulator",
    "Experts",
    "Groups",
    "LatentNorm",
    "LatentProjections",
    "MoELayer",
    "OwnActivation",
    "Plan",
    "Router",
    "RouterLosses",
    "Routing",
    "Share",
    "SharedExperts",
    "Statistics",
    "average_expert_gradients",
    "build_moe_layer",
    "exclude_experts_from_ddp",
    "experts_without_activation",
]

pickling.publish(__name__)
pickling.keep_old_names(OLD_NAMES)
