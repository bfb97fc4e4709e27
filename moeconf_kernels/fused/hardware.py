"""The facts about a GPU from which kernels and tiles are chosen."""

import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    capability: tuple[int, int]
    shared_memory: int
    """Bytes that one program may use."""
    multiprocessors: int


INTERPRETER = Gpu(capability=(0, 0), shared_memory=2**20, multiprocessors=1)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    facts = torch.cuda.get_device_properties(device)
    shared_memory = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu((facts.major, facts.minor), shared_memory, facts.multi_processor_count)
