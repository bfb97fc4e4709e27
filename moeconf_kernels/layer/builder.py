"""From a config to a layer, or to every reason why there can be none."""

import torch

from moeconf import ConfigError, Diagnostic, ModelParallelConfig, TransformerConfig
from moeconf.config.catalog import OWNERS
from moeconf.engine import Job, Target, judge
from moeconf.model.layers import moe_layers
from moeconf.releases import release
from moeconf.rules import all_rules
from moeconf.rules.declare import STOPS_THE_LAYER
from moeconf.rules.layer import NO_SUCH_LAYER, Processes
from moeconf_kernels.layer.machine import default_device, environment_of
from moeconf_kernels.layer.module import MoELayer
from moeconf_kernels.layer.parallel.groups import Group, Groups, find_groups, world_size


def build_moe_layer(
    config: ModelParallelConfig,
    device: torch.device | str | int | None = None,
    layer_number: int | None = None,
    batch_first: bool = False,
    ep_group: Group = None,
    etp_group: Group = None,
    *,
    replica_group: Group = None,
    sequence_group: Group = None,
) -> MoELayer:
    """Build and initialise one MoE layer of the model that `config` describes.

    Args:
        device: By default the current GPU, or the CPU where there is none.
        layer_number: Counts from 1, as in Megatron. By default the first layer with experts.
        batch_first: Whether a three-dimensional input is [batch, seq, hidden].
        ep_group, etp_group: The ranks that share the experts, by number and by width. If neither
            is given, all ranks must call this together, and both are made from the world.
        replica_group: The ranks that hold the same expert weights as this one. Without it, every
            rank of the world is taken to hold this layer.
        sequence_group: The ranks that hold the other parts of this rank's sequences.

    Raises:
        ConfigError: The layer cannot be built here. No collective has run by then.
    """
    config, mistakes = with_experts(config)._rechecked()
    if any(found.origin == "schema" for found in mistakes):
        raise ConfigError(mistakes)
    layer_number = _layer_number(config, layer_number)
    if device is None:
        deferred = config.init_model_with_meta_device or torch.get_default_device().type == "meta"
        device = "meta" if deferred else default_device()
    device = torch.device(device)
    target = default_device() if device.type == "meta" else device

    given = Groups(ep_group, etp_group, replica_group, sequence_group)
    if problems := _obstacles(config, target, given) or mistakes:
        raise ConfigError(problems)
    layer = MoELayer(config, find_groups(config, given), layer_number, batch_first, target)
    if device.type != "meta":
        layer.to_empty(device=device).reset_parameters()
    return layer


def with_experts(config: ModelParallelConfig) -> TransformerConfig:
    if not isinstance(config, ModelParallelConfig):
        raise TypeError(
            f"expected a moeconf config, not a {type(config).__name__}; moeconf.load makes one "
            "from a file or a mapping"
        )
    if not isinstance(config, TransformerConfig) or config.num_moe_experts is None:
        message = "num_moe_experts is not set, so the model has no MoE layer"
        raise ConfigError([NO_SUCH_LAYER.diagnostic(message, ["num_moe_experts"])])
    return config


def _layer_number(config: TransformerConfig, asked: int | None) -> int:
    numbers = [layer + 1 for layer in moe_layers(config)]
    if numbers and (asked is None or asked in numbers):
        return numbers[0] if asked is None else asked
    message = "moe_layer_freq gives no layer experts"
    if numbers:
        message = (
            f"layer {asked} has no experts; counting from 1, the first layer that has is "
            f"{numbers[0]} and the last {numbers[-1]}"
        )
    raise ConfigError([NO_SUCH_LAYER.diagnostic(message, ["moe_layer_freq"])])


def _obstacles(config: TransformerConfig, device: torch.device, given: Groups) -> list[Diagnostic]:
    """Every reason not to build here. Each rank can tell by itself, and none can be silenced."""
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"the layer was asked for on {device}, but torch finds no CUDA device")
    sizes = (None if group is None else group.size() for group in (given.ep, given.etp))
    values = {name: value for name, value in config.to_dict().items() if name in OWNERS}
    views = {"layer": Processes(world_size(), *sizes)}
    job = Job(type(config), values | {"ignored_rules": []}, views=views)
    targeted = release(values.get("megatron_version"))
    report = judge(job, targeted, Target(environment_of(device)), _stops_the_layer)
    return list(filter(_stops_the_layer, report.errors))


def _stops_the_layer(found: Diagnostic) -> bool:
    return found.origin == "schema" or STOPS_THE_LAYER in all_rules()[found.code].tags
