"""The machine that a job is meant for, which need not be this one."""

import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass

from moeconf.devices import Device, find_device

Version = tuple[int, ...]


def parse_version(text: str) -> Version:
    """Read the release of a version, padded to three numbers: `2.9rc1+cu130` is (2, 9, 0)."""
    release = re.match(r"v?([0-9]{1,9}(\.[0-9]{1,9})*)", str(text))
    if release is None:
        raise ValueError(f"{text!r} is no version; write one such as 2.9.0")
    parts = tuple(map(int, release[1].split(".")))
    return parts + (0,) * (3 - len(parts))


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
    memory_gib: float | None = None
    """The memory of one device, where it is not the usual one for the name."""
    gpus_per_node: int | None = None
    node_link: float | None = None
    network_link: float | None = None
    """For planning: the GPUs that NVLink joins, and a GPU's GB/s in one direction inside and
    between those nodes. Unset, they are the device's usual ones."""
    host_memory: float | None = None
    """The memory of one node, in GiB."""

    def __post_init__(self) -> None:
        if self.gpus is not None:
            if not isinstance(self.gpus, numbers.Integral) or self.gpus is True or self.gpus < 1:
                raise ValueError(f"gpus must be a whole number of at least 1, not {self.gpus!r}")
            object.__setattr__(self, "gpus", int(self.gpus))
        for name in "memory_gib", "gpus_per_node", "node_link", "network_link", "host_memory":
            if (amount := getattr(self, name)) is not None and not 0 < amount < 10**6:
                raise ValueError(f"{name} must be a positive amount, not {amount!r}")
        if self.device is not None:
            find_device(self.device)
        self.releases()

    @property
    def accelerator(self) -> Device | None:
        """What is known of the device. A memory alone is taken for a CUDA device's."""
        if self.memory_gib is None:
            return None if self.device is None else find_device(self.device)
        return find_device(self.device or "cuda")._replace(memory_gib=self.memory_gib)

    @property
    def capacity(self) -> float | None:
        """The bytes of one device, where they are known."""
        device = self.accelerator
        return device.memory_gib * 2**30 if device and device.memory_gib else None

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
