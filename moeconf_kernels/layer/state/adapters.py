"""The adapters that PEFT puts around experts which are spread over ranks.

Each rank's are its own, so a checkpoint must not take them for copies. It is shown the ranks'
tensors one after the other, and so loads at the EP and ETP at which it was saved.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from moeconf_kernels.layer.experts import Experts
from moeconf_kernels.layer.state import distributed_checkpoint


class Adapters:
    """They answer as `Experts` do for their own weights."""

    def __init__(self, wrapped: nn.Module) -> None:
        """`wrapped` is what stands in the experts' place in the layer."""
        self._wrapped = wrapped
        self.experts = next(each for each in wrapped.modules() if isinstance(each, Experts))

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        own = set(self.experts.parameters())
        for name, parameter in self._wrapped.named_parameters():
            if parameter not in own:
                yield name, parameter

    def as_global(self, name: str, local: Tensor) -> Tensor:
        return distributed_checkpoint.in_a_row(self.experts.share, local)

    def as_local(self, name: str, value: Tensor) -> Tensor:
        parameter = self._wrapped.get_parameter(name)
        return distributed_checkpoint.out_of_the_row(self.experts.share, name, value, parameter)


def present_whole(layer: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    """The layer's hook after `state_dict`."""
    adapters = Adapters(layer.experts)
    for name, parameter in adapters.named_parameters():
        key = f"{prefix}experts.{name}"
        if key in state and state[key] is not parameter:  # as it is under `keep_vars`
            state[key] = adapters.as_global(name, state[key])


def take_share(layer: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Its hook before `load_state_dict`."""
    adapters = Adapters(layer.experts)
    for name, _parameter in adapters.named_parameters():
        if (key := f"{prefix}experts.{name}") in state:
            state[key] = adapters.as_local(name, state[key])
