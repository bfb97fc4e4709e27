"""The private names in layers that releases 0.1.0 and 0.2.0 pickled, as `torch.save(layer)` does.

Names that are still right are listed too, so that their files are free to move.
"""

from typing import Any

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import fused_experts
from moeconf_kernels.layer.activations import OwnActivation
from moeconf_kernels.layer.experts import Experts
from moeconf_kernels.layer.latent import LatentNorm, LatentProjections
from moeconf_kernels.layer.memory.recompute import experts_without_activation
from moeconf_kernels.layer.module import MoELayer
from moeconf_kernels.layer.parallel.groups import Groups
from moeconf_kernels.layer.parallel.share import Share
from moeconf_kernels.layer.plan import Plan
from moeconf_kernels.layer.routing.accumulator import Accumulator
from moeconf_kernels.layer.routing.balancing import RouterLosses
from moeconf_kernels.layer.routing.router import Router, Routing, Statistics
from moeconf_kernels.layer.shared_experts import SharedExperts
from moeconf_kernels.reference import reference_experts


class _OldShare(Share):
    """Turns into a `Share` as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["intermediate_size"] = state.pop("width")
        vars(self).update(state)
        object.__setattr__(self, "__class__", Share)


class _Discarded(tuple[()]):
    """Stands in for a part of the cache of quantized weights, which is dropped on loading."""

    def __new__(cls, *items: Any) -> "_Discarded":
        return super().__new__(cls)


_LAYER = "moeconf_kernels.layer"
_ROUTER = {"Router": Router, "Routing": Routing, "Statistics": Statistics}
OLD_NAMES: dict[str, dict[str, Any]] = {
    # 0.1.0
    f"{_LAYER}.balancing": {"RouterLosses": RouterLosses},
    f"{_LAYER}.groups": {"Groups": Groups},
    f"{_LAYER}.router": _ROUTER,
    f"{_LAYER}.saving": {"experts_without_activation": experts_without_activation},
    f"{_LAYER}.share": {"Share": _OldShare},
    f"{_LAYER}.tally": {"Tally": Accumulator},
    # 0.2.0
    f"{_LAYER}.memory.recompute": {"experts_without_activation": experts_without_activation},
    f"{_LAYER}.parallel.groups": {"Groups": Groups},
    f"{_LAYER}.parallel.share": {"Share": Share},
    f"{_LAYER}.routing.accumulator": {"Accumulator": Accumulator},
    f"{_LAYER}.routing.balancing": {"RouterLosses": RouterLosses},
    f"{_LAYER}.routing.router": _ROUTER,
    "moeconf_kernels.fused.fp8.operands": {"QuantizedExperts": _Discarded, "Weight": _Discarded},
    # Both
    f"{_LAYER}.activations": {"_OwnActivation": OwnActivation},
    f"{_LAYER}.experts": {"Experts": Experts, "_Cache": _Discarded},
    f"{_LAYER}.latent": {"LatentProjections": LatentProjections, "_Norm": LatentNorm},
    f"{_LAYER}.module": {"MoELayer": MoELayer},
    f"{_LAYER}.plan": {"Plan": Plan},
    f"{_LAYER}.shared_experts": {"SharedExperts": SharedExperts},
    "moeconf_kernels.activation": {"Activation": Activation},
    "moeconf_kernels.fused.experts": {"fused_experts": fused_experts},
    "moeconf_kernels.reference": {"reference_experts": reference_experts},
}
