"""The machine that a job is meant for, which need not be this one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Version = tuple[int, ...]


class Device(NamedTuple):
    """What is known about an accelerator."""

    name: str
    type: str
    """torch's name for the kind of device."""
    capability: tuple[int, int] | None = None
    memory_gib: int | None = None
    """Rounded up, and for the largest model sold under the name, so that it never raises a false
    alarm."""


DeviceType = Literal["cpu", "cuda", "npu", "xpu", "mps", "hpu", "mlu", "musa", "xla", "meta"]
DEVICE_TYPES = get_args(DeviceType)
_GPUS = {
    "v100": ((7, 0), 32),
    "t4": ((7, 5), 16),
    "a100": ((8, 0), 80),
    "a100-40gb": ((8, 0), 40),
    "a100-80gb": ((8, 0), 80),
    "a800": ((8, 0), 80),
    "a10": ((8, 6), 24),
    "a40": ((8, 6), 48),
    "a6000": ((8, 6), 48),
    "rtx3090": ((8, 6), 24),
    "l4": ((8, 9), 24),
    "l40": ((8, 9), 48),
    "l40s": ((8, 9), 48),
    "rtx4090": ((8, 9), 24),
    "h100": ((9, 0), 80),
    "h100-nvl": ((9, 0), 94),
    "h800": ((9, 0), 80),
    "h20": ((9, 0), 141),
    "h200": ((9, 0), 141),
    "gh200": ((9, 0), 144),
    "b100": ((10, 0), 192),
    "b200": ((10, 0), 192),
    "gb200": ((10, 0), 192),
    "b300": ((10, 3), 288),
    "gb300": ((10, 3), 288),
    "rtx5090": ((12, 0), 32),
}
DEVICES = {name: Device(name, name) for name in DEVICE_TYPES} | {
    name: Device(name, "cuda", *facts) for name, facts in _GPUS.items()
}


def find_device(name: str) -> Device:
    """Look up a device type (`cuda`, `cuda:0`), a GPU (`H100`) or a CUDA generation (`sm_90`)."""
    key = str(name).lower().partition(":")[0]
    if key in DEVICES:
        return DEVICES[key]
    if generation := re.fullmatch(r"sm_?([0-9]{1,2})([0-9])", key):
        return Device(key, "cuda", (int(generation[1]), int(generation[2])))
    raise ValueError(f"device {name!r} is none of {', '.join(DEVICES)}, nor of the form sm_90")


def parse_version(text: str) -> Version:
    """Read the release of a version, padded to three numbers: `2.9rc1+cu130` is (2, 9, 0)."""
    release = re.match(r"v?([0-9]{1,9}(\.[0-9]{1,9})*)", str(text))
    if release is None:
        raise ValueError(f"{text!r} is no version; write one such as 2.9.0")
    numbers = tuple(map(int, release[1].split(".")))
    return numbers + (0,) * (3 - len(numbers))


@dataclass(frozen=True)
class Environment:
    """Facts about the target. A rule that needs a fact which was left out is skipped."""

    gpus: int | None = None
    """The number of GPUs in the whole job."""
    device: str | None = None
    """`cpu`, `cuda`, `npu`, `a100`, `h100`, `b200`, `sm_90` and so on."""
    versions: Mapping[str, str | None] | None = None
    """Package versions; None for a package that is absent."""
    variables: Mapping[str, str] | None = None
    """Environment variables."""

    def __post_init__(self) -> None:
        if self.gpus is not None and (type(self.gpus) is not int or self.gpus < 1):
            raise ValueError(f"gpus must be a whole number of at least 1, not {self.gpus!r}")
        if self.device is not None:
            find_device(self.device)
        self.releases()

    @property
    def megatron(self) -> str | None:
        """The version of megatron-core, if it is given."""
        for package, version in (self.versions or {}).items():
            if package.lower().replace("-", "_") == "megatron_core":
                return version
        return None

    def releases(self) -> dict[str, Version | None]:
        """`versions`, parsed, under lower-case names with underscores."""
        return {
            package.lower().replace("-", "_"): None if version is None else parse_version(version)
            for package, version in (self.versions or {}).items()
        }
