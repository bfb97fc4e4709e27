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


def gpu_of(device: torch.device) -> Gpu:
    """Meta tensors stand for the current GPU's."""
    if device.type == "cpu":
        return INTERPRETER
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu(index: int) -> Gpu:
    facts = torch.cuda.get_device_properties(index)
    shared_memory = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu((facts.major, facts.minor), shared_memory, facts.multi_processor_count)
