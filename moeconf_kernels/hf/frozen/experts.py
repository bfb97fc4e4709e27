"""Read one stacked weight from a checkpoint, and pack it or keep its bits."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from moeconf_kernels.hf.frozen.checkpoint import BLOCKS, SCALES, Checkpoint, Source
from moeconf_kernels.hf.frozen.errors import check_shape, naming, require_format
from moeconf_kernels.hf.frozen.slots import Slot
from moeconf_kernels.hf.frozen.stacks import Stack, stack_of
from moeconf_kernels.packed import FORMATS, PackedExperts, pack_experts

_VALUES_AT_ONCE = 2**25


def read_weights(
    source: Source, slots: Mapping[str, Slot], checkpoint: Checkpoint, model: Any
) -> dict[str, PackedExperts]:
    """The weights that the source makes, as [experts, out, in]. Nearly always, that is one."""
    slot = slots[source.name]
    if source.companions.keys() & {BLOCKS, SCALES}:
        return {slot.name: _read_blocks(source, slot, checkpoint)}
    if not source.keys:
        return {}
    stack = stack_of(source, slot, checkpoint)
    if source.is_fp8(checkpoint):
        require_format(slot.name, "fp8", slot.format)
        if stack is None:
            raise ValueError(f"{slot.name}: transformers rearranges it, which breaks FP8's blocks")
        return {slot.name: _read_fp8(source, stack, slot, checkpoint)}
    for key in source.all_keys:
        if not (dtype := checkpoint.headers[key].dtype).is_floating_point:
            raise ValueError(f"{key} holds {dtype}, which is neither a float nor a known format")
    if stack is not None:
        stack.check(slot, checkpoint)
        values = (stack.read(some, checkpoint, slot.device) for some in _few_at_a_time(slot))
        return {slot.name: _pack(values, slot)}
    weights = source.convert(checkpoint.read(source.all_keys), model)
    return {name: _pack_whole(weight, slots[name]) for name, weight in weights.items()}


def _read_blocks(source: Source, slot: Slot, checkpoint: Checkpoint) -> PackedExperts:
    """As gpt-oss is published, and as moeconf saves every format."""
    for ending in BLOCKS, SCALES:
        if ending not in source.companions:
            raise ValueError(f"the checkpoint has no {slot.name}{ending}")
    parts = 1
    if source.keys:  # moeconf has saved it
        (marker,) = checkpoint.read(source.all_keys).values()
        check_shape(source.all_keys[0], marker.shape, (1,))
        parts = int(marker)
    else:
        require_format(slot.name, "mxfp4", slot.format)
    codes, scales = source.companions[BLOCKS], source.companions[SCALES]
    for key in codes, scales:  # `PackedExperts` checks the other sizes
        shape = checkpoint.headers[key].shape
        check_shape(key, shape, (slot.shape[0], *shape[1:]))
    return _keep_bits(Stack([[codes]]), Stack([[scales]]), parts, slot, checkpoint)


def _read_fp8(source: Source, codes: Stack, slot: Slot, checkpoint: Checkpoint) -> PackedExperts:
    codes.check(slot, checkpoint)
    form, scales = FORMATS["fp8"], []
    for keys in codes.parts:
        scales.append([source.fp8_scales_of(key, checkpoint) for key in keys])
        for key, its_scales in zip(keys, scales[-1], strict=True):
            header = checkpoint.headers[key]
            if header.dtype != torch.float8_e4m3fn:
                raise ValueError(f"{key} holds {header.dtype}, and not torch.float8_e4m3fn")
            blocks = form.scales_shape((1, *header.shape[-2:]), 1)[1:]
            found = checkpoint.headers[its_scales].shape
            check_shape(its_scales, found, (*header.shape[:-2], *blocks))
    # Gate and up were quantized apart, so the second starts a new block.
    parts = len(codes.parts) if slot.shape[1] // len(codes.parts) % form.block_rows else 1
    return _keep_bits(codes, codes._replace(parts=scales), parts, slot, checkpoint)


def _keep_bits(
    codes: Stack, scales: Stack, parts: int, slot: Slot, checkpoint: Checkpoint
) -> PackedExperts:
    pieces = (
        (codes.read(some, checkpoint, slot.device), scales.read(some, checkpoint, slot.device))
        for some in _few_at_a_time(slot)
    )
    tensors = _join(pieces, slot)
    with naming(slot.name):
        weight = PackedExperts(slot.format, *tensors, slot.dtype, parts=parts)
    check_shape(slot.name, weight.shape, slot.shape)
    return weight


def _pack_whole(weight: Tensor, slot: Slot) -> PackedExperts:
    weight = weight.mT if slot.is_transposed else weight
    check_shape(slot.name, weight.shape, slot.shape)
    return _pack((weight[some].to(slot.device) for some in _few_at_a_time(slot)), slot)


def _pack(pieces: Iterable[Tensor], slot: Slot) -> PackedExperts:
    def packed_pieces() -> Iterator[tuple[Tensor, Tensor]]:
        for some, values in zip(_few_at_a_time(slot), pieces, strict=True):
            values = values.to(slot.dtype)
            # `pack_experts` would count the experts from the start of the piece.
            largest = torch.linalg.vector_norm(values, torch.inf, dim=(1, 2))
            if not (finite := largest.isfinite()).all():
                expert = some.start + finite.tolist().index(False)
                raise ValueError(
                    f"{slot.name}: expert {expert} has weights that are not finite in {slot.dtype}"
                )
            packed = pack_experts(values, slot.format)
            yield packed.codes, packed.scales

    return PackedExperts(slot.format, *_join(packed_pieces(), slot), slot.dtype, check_values=False)


def _join(pieces: Iterable[tuple[Tensor, Tensor]], slot: Slot) -> tuple[Tensor, Tensor]:
    """The codes and the scales of all experts. Unlike `torch.cat`, it holds one piece at a time."""
    for some, (codes, scales) in zip(_few_at_a_time(slot), pieces, strict=True):
        if some.start == 0:
            all_codes = codes.new_empty(slot.shape[0], *codes.shape[1:])
            all_scales = scales.new_empty(slot.shape[0], *scales.shape[1:])
        all_codes[some], all_scales[some] = codes, scales
    return all_codes, all_scales


def _few_at_a_time(slot: Slot) -> list[slice]:
    experts, rows, columns = slot.shape
    count = max(1, _VALUES_AT_ONCE // (rows * columns))
    return [slice(first, first + count) for first in range(0, experts, count)]
