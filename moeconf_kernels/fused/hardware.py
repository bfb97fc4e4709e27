"""What a GPU can do. Kernel families and tiles are chosen from these facts alone."""

import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    capability: tuple[int, int]
    """NVIDIA's compute capability, or (0, 0) for anything else."""
    shared_memory: int
    """Bytes that one program may use."""
    multiprocessors: int

    @property
    def has_tma(self) -> bool:
        """The Tensor Memory Accelerator, which Hopper and Blackwell have."""
        return self.capability >= (9, 0)


INTERPRETER = Gpu(capability=(0, 0), shared_memory=2**20, multiprocessors=2)


def gpu_of(device: torch.device) -> Gpu:
    """Meta tensors stand for the current GPU's."""
    if device.type == "cpu":
        return INTERPRETER
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu(index: int) -> Gpu:
    facts = torch.cuda.get_device_properties(index)
    shared_memory = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    capability = (0, 0) if torch.version.hip else (facts.major, facts.minor)
    return Gpu(capability, shared_memory, facts.multi_processor_count)
