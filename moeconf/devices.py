"""The accelerators that moeconf knows, by the names that people and their tools give them."""

import functools
import re
from typing import Literal, NamedTuple, get_args


class Device(NamedTuple):
    """What is known about an accelerator."""

    name: str
    type: str
    """torch's name for the kind of device."""
    capability: tuple[int, int] | None = None
    """NVIDIA's compute capability."""
    memory_gib: float | None = None
    """What the usual model of the name reports, rounded up."""

    @property
    def gpus_per_host(self) -> int:
        """How many of them share the memory of one node, as a rule."""
        return _PER_HOST.get(self.name, 8)


_PER_HOST = {"gh200": 4, "gb200": 4, "gb300": 4, "910c": 16}
DeviceType = Literal["cpu", "cuda", "npu", "xpu", "mps", "hpu", "mlu", "musa", "xla", "meta"]
DEVICE_TYPES = get_args(DeviceType)
_MEMORY: dict[tuple[str, tuple[int, int] | None], dict[str, int]] = {
    ("cuda", (7, 0)): {"v100": 32, "v100s": 32},
    ("cuda", (7, 5)): {"t4": 16},
    ("cuda", (8, 0)): {"a100": 80, "a100-40gb": 40, "a100-80gb": 80, "a800": 80, "a30": 24},
    ("cuda", (8, 6)): {"a10": 24, "a10g": 24, "a40": 48, "a5000": 24, "a6000": 48, "rtx3090": 24},
    ("cuda", (8, 9)): {"l4": 24, "l20": 48, "l40": 48, "l40s": 48, "rtx4090": 24, "rtx6000ada": 48},
    ("cuda", (9, 0)): {
        "h100": 80,
        "h100-nvl": 94,
        "h800": 80,
        "h20": 96,
        "h20-3e": 141,
        "h200": 141,
        "h200-nvl": 141,
        "gh200": 144,
        "gh200-120gb": 96,
        "gh200-480gb": 96,
    },
    ("cuda", (10, 0)): {"b100": 178, "b200": 178, "gb200": 185},
    ("cuda", (10, 3)): {"b300": 269, "gb300": 278},
    ("cuda", (12, 0)): {"rtx5090": 32, "rtxpro6000": 96},
    # torch calls AMD's GPUs cuda too.
    ("cuda", None): {
        "mi210": 64,
        "mi250x": 64,
        "mi300x": 192,
        "mi325x": 256,
        "mi350x": 288,
        "mi355x": 288,
    },
    ("npu", None): {"910b": 64, "910b1": 64, "910b2": 64, "910b3": 64, "910b4": 32, "910c": 64},
}
DEVICES = {name: Device(name, name) for name in DEVICE_TYPES} | {
    name: Device(name, *kind, size)
    for kind, sizes in _MEMORY.items()
    for name, size in sizes.items()
}
_NO_PART_OF_THE_MODEL = r"""(?x) nvidia|tesla|geforce|amd|instinct|huawei|ascend|generation
    |blackwell|server|workstation|edition|max-q|oam|pcie|sxm\d?|hbm\de?|\b(?:[alp]c|ls|vf)\b
    |(?<=\d)\ ?d\b|rtx(?=\ ?a\d)"""


@functools.cache
def find_device(name: str) -> Device:
    """Look up a device type (`cuda:0`), a CUDA generation (`sm_90a`), or a GPU as nvidia-smi and
    torch print it (`NVIDIA H100 80GB HBM3`). A size in the name counts."""
    text = str(name)[:100].lower().partition(":")[0].strip()
    if generation := re.fullmatch(r"sm_?([0-9]{1,2})([0-9])[af]?", text):
        return Device(text, "cuda", (int(generation[1]), int(generation[2])))
    by_letters = {key.replace("-", ""): device for key, device in DEVICES.items()}
    words = re.findall("[a-z0-9]+", re.sub(_NO_PART_OF_THE_MODEL, " ", text))
    if device := by_letters.get("".join(words)):
        return device
    size = words and re.fullmatch("([1-9][0-9]*)g(?:i?b)?", words[-1])
    if size and (device := by_letters.get("".join(words[:-1]))):
        return device._replace(memory_gib=int(size[1]))
    raise ValueError(f"device {name!r} is none of {', '.join(DEVICES)}, nor of the form sm_90")
