"""What the layer will run for a config on a device, and why."""

import dataclasses
import warnings
from collections.abc import Iterator

import torch

from moeconf import ConfigWarning, TransformerConfig
from moeconf.model.fp8 import recipe_of
from moeconf.model.support import notes_on
from moeconf.rules.layer import SETTLED_FOR_TORCH
from moeconf_kernels.activation import Activation
from moeconf_kernels.layer.activations import activation_of
from moeconf_kernels.layer.machine import backend_on
from moeconf_kernels.layer.parallel.groups import Groups, size_of, world_size
from moeconf_kernels.layer.parallel.share import Share

_DISPATCHERS = {
    "allgather": "every rank sees every token",
    "alltoall": "a token travels once for each of its experts",
    "flex": "a token travels once to each rank that needs it; torch collectives carry it, "
    "not DeepEP",
}
_RECOMPUTE = {
    "moe": "only the layer's input is kept",
    "moe_act": "the activation is rebuilt from the first product",
    "shared_experts": "the shared experts keep only their input",
}
_OFFLOAD = {
    "expert_fc1": "the experts' input waits in host memory",
    "moe_act": "the first product's output waits in host memory",
}
_IN_FP8 = "the routed experts' GEMMs run in E4M3; the rest of the layer is not quantized"
_NARROWEST_TO_GAIN = 1024
"""In docs/fp8.md, narrower experts are slower in FP8 unless their weights are cached."""
_FP8_MAY_NOT_PAY = (
    "FP8 may not pay at an intermediate size of {}: quantizing can cost what its GEMMs save"
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Print it for a summary."""

    backend: str
    dispatcher: str
    recompute: tuple[str, ...]
    offload: tuple[str, ...]
    reasons: dict[str, str]
    """Why, for each of the four choices above, and for those below that apply."""
    notes: tuple[str, ...]
    """Mostly, what runs in place of the Megatron features that the config asks for."""
    device_type: str
    kernels: str | None = None
    """The Triton backend's kernel family for the routed experts: "hopper" or "portable"."""
    fp8: str | None = None
    """The recipe, if the routed experts run in FP8."""

    def __str__(self) -> str:
        lines = []
        for topic, reason in self.reasons.items():
            choice = getattr(self, topic)
            shown = choice if isinstance(choice, str) else ", ".join(choice or ()) or "none"
            lines.append(f"{topic:<12}{shown} ({reason})")
        return "\n".join([*lines, *(f"{'note':<12}{note}" for note in self.notes)])


def make_plan(
    config: TransformerConfig,
    groups: Groups,
    layer_number: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Plan:
    backend = backend_on(device, config)
    if backend.settled:
        message = f"the experts run in plain torch, which is slow on a GPU: {backend.reason}"
        found = SETTLED_FOR_TORCH.diagnostic(message, ["moe_backend"])
        warnings.warn(ConfigWarning(found), stacklevel=5)
    recompute, offload = _recomputed(config), _offloaded(config)
    kernels, reasons = None, {"backend": backend.reason}
    fp8, share = recipe_of(config, layer_number), Share.of(config, groups)
    if backend.name == "triton":
        kernels, reasons["kernels"] = _kernels(config, share, device, dtype, fp8 is not None)
    if config.fp8:
        reasons["fp8"] = _IN_FP8 if fp8 else "first_last_layers_bf16 exempts this layer"
    reasons |= {
        "dispatcher": _dispatch_reason(config.moe_token_dispatcher_type, groups),
        "recompute": "; ".join(_RECOMPUTE[name] for name in recompute)
        or (_RECOMPUTE["moe_act"] + " anyway" if backend.name == "triton" else "not asked for"),
        "offload": "; ".join(_OFFLOAD[name] for name in offload) or "not asked for",
    }
    notes = (*notes_on(config), *_caveats(config, groups, layer_number))
    if fp8 and backend.name == "torch":
        notes += ("the torch backend emulates FP8, which is slower than doing without it",)
    elif fp8 and share.intermediate_size < _NARROWEST_TO_GAIN:
        notes += (_FP8_MAY_NOT_PAY.format(share.intermediate_size),)
    choices = backend.name, config.moe_token_dispatcher_type, recompute, offload
    return Plan(*choices, reasons, notes, device.type, kernels, fp8)


def _kernels(
    config: TransformerConfig, share: Share, device: torch.device, dtype: torch.dtype, fp8: bool
) -> tuple[str, str]:
    from moeconf_kernels.fused.families import choose_for_experts  # they need Triton
    from moeconf_kernels.fused.fp8.families import choose as choose_for_fp8

    hidden, activation = config.moe_latent_size or config.hidden_size, activation_of(config)
    w1 = torch.empty(share.held, share.fc1_size, hidden, dtype=dtype, device="meta")
    w2 = w1.new_empty(share.held, hidden, share.intermediate_size)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        fused = activation if isinstance(activation, Activation) else None
        choice = choose_for_fp8(device) if fp8 else choose_for_experts(w1, w2, fused)
    return choice.name, choice.reason


def _recomputed(config: TransformerConfig) -> tuple[str, ...]:
    asked = set(config.recompute_modules or ())
    if config.moe_shared_expert_intermediate_size is None:
        asked.discard("shared_experts")
    if config.recompute_granularity != "selective":
        return ()
    return ("moe",) if "moe" in asked else tuple(name for name in _RECOMPUTE if name in asked)


def _offloaded(config: TransformerConfig) -> tuple[str, ...]:
    asked = config.offload_modules or ()
    if not config.fine_grained_activation_offloading or "moe" in _recomputed(config):
        return ()
    return tuple(name for name in _OFFLOAD if name in asked or "fused_group_mlp" in asked)


def _dispatch_reason(kind: str, groups: Groups) -> str:
    if groups.shards == 1:
        return f"idle, as this process holds every expert; with EP, {_DISPATCHERS[kind]}"
    return f"EP {size_of(groups.ep)}, ETP {size_of(groups.etp)}: {_DISPATCHERS[kind]}"


def _caveats(config: TransformerConfig, groups: Groups, layer_number: int) -> Iterator[str]:
    if layer_number <= config.moe_num_hash_layers:
        yield "router.tid2eid deals token ids out to the experts in turn until a table is loaded"
    kinds = config.moe_router_load_balancing_type
    if config.moe_router_enable_expert_bias or kinds == "quantile_balancing":
        yield "the router's balancing bias moves only when finish_step is called"
    if callable(config.activation_func):
        yield "activation_func is the config's own function, and runs in torch"
    if config.pipeline_model_parallel_size > 1 and groups.ranks == world_size() > 1:
        yield "statistics are summed over the whole world; with pipelining, pass replica_group"
