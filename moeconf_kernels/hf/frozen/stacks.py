"""Read a few experts of a weight, however the checkpoint lays them out."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose

from moeconf_kernels.hf.frozen.checkpoint import Checkpoint, Source
from moeconf_kernels.hf.frozen.errors import check_shape
from moeconf_kernels.hf.frozen.slots import Slot


class Stack(NamedTuple):
    """A weight that the checkpoint holds so that any range of its experts can be read alone."""

    parts: list[list[str]]
    """Such as the gate's and the up projection's keys: one for each expert, or one for all."""
    per_expert: bool = False
    transposed: bool = False
    """The checkpoint has [in, out]."""

    def check(self, slot: Slot, checkpoint: Checkpoint) -> None:
        for keys in self.parts:
            expected = slot.shape[0] if self.per_expert else 1
            if len(keys) != expected:
                raise ValueError(
                    f"{slot.name} needs {expected} tensors like {keys[0]}, but the checkpoint "
                    f"has {len(keys)}"
                )
            for key in keys:
                check_shape(key, checkpoint.headers[key].shape, self._part_shape(slot))

    def read(self, experts: slice, checkpoint: Checkpoint, device: torch.device) -> Tensor:
        parts = []
        for keys in self.parts:
            if self.per_expert:
                tensors = checkpoint.read(keys[experts])
                parts.append(torch.stack([tensors[key].to(device) for key in keys[experts]]))
            else:
                parts.append(checkpoint.read(keys)[keys[0]][experts].to(device))
        joined = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return joined.mT if self.transposed else joined

    def _part_shape(self, slot: Slot) -> tuple[int, ...]:
        experts, rows, columns = slot.shape
        matrix = (columns, rows) if self.transposed else (rows // len(self.parts), columns)
        return matrix if self.per_expert else (experts, *matrix)


def stack_of(source: Source, slot: Slot, checkpoint: Checkpoint) -> Stack | None:
    """None if transformers does more to the tensors than stack, join or transpose them."""
    if source.converter is None or None in source.keys:  # it is stored as the model has it
        return Stack([source.all_keys], transposed=slot.is_transposed)
    if missing := [each for each in source.converter.source_patterns if each not in source.keys]:
        raise ValueError(
            f"{slot.name} needs tensors like {missing[0]}, and the checkpoint has none"
        )
    parts = [source.keys[pattern] for pattern in source.converter.source_patterns]
    if slot.is_transposed:
        return None
    match source.converter.operations:
        case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1)]:
            return Stack(parts, per_expert=True)
        case [Concatenate(dim=1)]:
            return Stack(parts)
        case [Transpose(dim0=1, dim1=2, check_dims=only_if_needed)]:
            fits = checkpoint.headers[parts[0][0]].shape == slot.shape
            return Stack(parts, transposed=not (only_if_needed and fits))
    return None
