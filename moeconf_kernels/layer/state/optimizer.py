"""Make optimizers present their state for spread experts as the layer presents the parameters.

That state is plain local tensors, of which a distributed checkpoint would keep one rank's.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moeconf_kernels.layer.experts import Experts
from moeconf_kernels.layer.state.adapters import Adapters

_Spread: TypeAlias = Experts | Adapters

# A list of references, since all ranks must go through the layers in one order.
_watched: list[weakref.ref[Any]] = []
_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def watch(layer: nn.Module) -> None:
    _install()
    _watched[:] = [*(other for other in _watched if other() is not None), weakref.ref(layer)]


@functools.cache
def _install() -> None:
    # An optimizer has no state before its first step, so that is early enough to meet it.
    register_optimizer_step_pre_hook(_before_step)


def _states(optimizer: Optimizer) -> Iterator[tuple[_Spread, str, Tensor]]:
    for layer in filter(None, (reference() for reference in _watched)):
        adapters = Adapters(layer.experts)
        for part in adapters.experts, adapters:
            for name, parameter in part.named_parameters():
                if parameter in optimizer.state:
                    yield part, name, parameter


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer not in _hooked:
        _hooked.add(optimizer)
        optimizer.register_state_dict_post_hook(_present_whole)
        optimizer.register_load_state_dict_post_hook(_take_share)
        _take_share(optimizer)


def _take_share(optimizer: Optimizer) -> None:
    for experts, name, parameter in _states(optimizer):
        state = optimizer.state[parameter]
        state.update(
            {k: experts.as_local(name, v) for k, v in state.items() if isinstance(v, Tensor)}
        )


def _present_whole(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    keys = {
        parameter: key
        for group, listed in zip(optimizer.param_groups, saved["param_groups"], strict=True)
        for parameter, key in zip(group["params"], listed["params"], strict=True)
    }
    for experts, name, parameter in _states(optimizer):
        saved["state"][keys[parameter]] = {
            key: experts.as_global(name, value)
            if getattr(value, "shape", None) == parameter.shape
            else value
            for key, value in saved["state"][keys[parameter]].items()
        }
