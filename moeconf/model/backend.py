"""Which implementation of the experts a config gets on a target."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

from moeconf.config.subject import Subject
from moeconf.config.versions import minor_of
from moeconf.devices import DEVICES, Device, find_device
from moeconf.environment import Environment

OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)


class BackendSettings(Protocol):
    """The fields that the choice reads."""

    @property
    def moe_backend(self) -> str | Mapping[Any, str]: ...
    @property
    def moe_grouped_gemm(self) -> bool: ...


class Backend(NamedTuple):
    """A choice of backend, with its reason."""

    name: Literal["triton", "torch"]
    reason: str
    obstacles: tuple[str, ...] = ()
    """What keeps Triton from running. With the name `triton`, the layer cannot be built."""
    settled: bool = False
    """`auto` had to take torch on a CUDA device, which deserves a warning."""


def choose_backend(config: BackendSettings, env: Environment) -> Backend:
    """Choose for `env`'s device, or for CUDA if it names none.

    Triton counts as present unless `env.versions` says otherwise.
    """
    device, wanted = device_of(env), named_backend(config, env)
    where = "" if isinstance(config.moe_backend, str) else f" on {device.type}"
    asked = f"moe_backend asks for {wanted}{where}"
    if wanted == "torch":
        return Backend("torch", asked)
    if wanted == "triton":
        interpreted = (env.variables or {}).get("TRITON_INTERPRET") == "1"
        return Backend("triton", asked, _obstacles(config, env, device, interpreted))
    if obstacles := _obstacles(config, env, device, interpreted=False):
        return Backend("torch", " and ".join(obstacles), obstacles, settled=device.type == "cuda")
    return Backend("triton", "the device is CUDA and moe_grouped_gemm is true")


def named_backend(config: BackendSettings, env: Environment) -> str:
    """What `moe_backend` says for the target, which may be `auto`."""
    setting = config.moe_backend
    return setting if isinstance(setting, str) else setting.get(device_of(env).type, "auto")


def asks_for_our_experts(c: Subject) -> bool:
    """A file cannot show a call of `register_megatron`, so `moe_backend: triton` stands for it."""
    return bool(c.num_moe_experts) and named_backend(c, c.env) == "triton"


def why_not_as_asked(c: Subject) -> str | None:
    from moeconf.model import fp8, megatron_experts  # most jobs do not ask

    return (
        " and ".join(choose_backend(c, c.env).obstacles)
        or megatron_experts.why_not_our_experts(c, minor_of(c.megatron_version))
        or fp8.why_not_on(c, device_of(c.env).capability)
        or (megatron_experts.why_not_with_adapters(c) if c.finetuning_type == "lora" else None)
    )


def has_our_experts(c: Subject) -> bool:
    return asks_for_our_experts(c) and not why_not_as_asked(c)


def device_of(env: Environment) -> Device:
    return DEVICES["cuda"] if env.device is None else find_device(env.device)


def _obstacles(
    config: BackendSettings, env: Environment, device: Device, interpreted: bool
) -> tuple[str, ...]:
    found = []
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        found.append(f"the device is {device.name}, not CUDA")
    if device.capability is not None and device.capability < OLDEST_CAPABILITY:
        found.append(f"the device is {device.name}, older than Triton's oldest GPU (Ampere)")
    triton = env.releases().get("triton", OLDEST_TRITON)
    if triton is None:
        found.append("Triton is not installed")
    elif triton < OLDEST_TRITON:
        found.append("Triton {}.{} is older than {}.{}".format(*triton[:2], *OLDEST_TRITON))
    if not config.moe_grouped_gemm:
        found.append("moe_grouped_gemm is false")
    return tuple(found)
