"""The names under which release 0.1.0 pickled the layer's parts, as `torch.save(layer)` does."""

import sys
from types import ModuleType
from typing import Any

from moeconf_kernels.layer.memory.recompute import experts_without_activation
from moeconf_kernels.layer.parallel.groups import Groups
from moeconf_kernels.layer.parallel.share import Share
from moeconf_kernels.layer.routing.accumulator import Accumulator
from moeconf_kernels.layer.routing.balancing import RouterLosses
from moeconf_kernels.layer.routing.router import Router, Routing, Statistics


class _OldShare(Share):
    """Turns into a `Share` as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["intermediate_size"] = state.pop("width")
        vars(self).update(state)
        object.__setattr__(self, "__class__", Share)


_MOVED: dict[str, dict[str, object]] = {
    "balancing": {"RouterLosses": RouterLosses},
    "groups": {"Groups": Groups},
    "router": {"Router": Router, "Routing": Routing, "Statistics": Statistics},
    "saving": {"experts_without_activation": experts_without_activation},
    "share": {"Share": _OldShare},
    "tally": {"Tally": Accumulator},
}


def register_old_paths() -> None:
    for name, members in _MOVED.items():
        module = ModuleType(f"{__package__}.{name}")
        vars(module).update(members)
        sys.modules[module.__name__] = module
