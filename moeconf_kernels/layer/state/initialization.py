"""Make parameters, and fill them so that the parallel layout does not show in their values."""

import contextlib
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moeconf import TransformerConfig
from moeconf.model.dtype import working_dtype
from moeconf_kernels.layer.parallel.groups import Groups


def params_dtype(config: TransformerConfig) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, working_dtype(config))
    return dtype


def empty_parameter(config: TransformerConfig, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=params_dtype(config)))


class Initializer:
    """Draws whole matrices in float32, each from a seed of its own.

    With one stream for all, ranks that were seeded alike would make the same experts, and ranks
    that were not would make replicas that differ.
    """

    def __init__(self, config: TransformerConfig, groups: Groups, device: torch.device) -> None:
        self._config = config
        self._device = torch.device("cpu") if config.use_cpu_initialization else device
        seed = [int(torch.randint(2**62, (), device="cpu"))]
        if groups.shards > 1:
            for group in filter(None, (groups.etp, groups.ep, groups.replicas)):
                dist.broadcast_object_list(seed, group=group, group_src=0)
        self._seeds = torch.Generator().manual_seed(seed[0])

    def seeds(self, count: int) -> list[int]:
        return torch.randint(2**62, (count,), generator=self._seeds, device="cpu").tolist()

    def draw(self, shape: tuple[int, ...], seed: int, output: bool = False) -> Tensor:
        """`output` picks the method for a linear layer that writes to the residual stream."""
        config = self._config
        method = config.output_layer_init_method if output else config.init_method
        assert method is not None, "a resolved config has both methods"
        values = torch.empty(shape, dtype=torch.float32, device=self._device)
        with _seeded(self._device, seed):
            method(values)
        return values

    def fill(self, parameter: Tensor | None, output: bool = False) -> None:
        if parameter is not None:
            parameter.copy_(self.draw(parameter.shape, self.seeds(1)[0], output))


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Init methods take no generator, so lend them the device's own."""
    on_cpu = device.type == "cpu"
    module = torch if on_cpu else torch.get_device_module(device)
    where = () if on_cpu else (device,)
    set_state: Callable[..., None] = module.set_rng_state
    before = module.get_rng_state(*where)
    set_state(torch.Generator(device).manual_seed(seed).get_state(), *where)
    try:
        yield
    finally:
        set_state(before, *where)
