"""The FP8 weights outside the experts.

They are a few percent of a model, so they are decoded as they load, and are ordinary layers from
then on. Their scales are kept, and give back the checkpoint's bits when the model is saved.
"""

from typing import Any

import torch
from torch import Tensor

from moeconf_kernels.hf.frozen.checkpoint import Checkpoint, Source, is_fp8
from moeconf_kernels.hf.frozen.errors import naming
from moeconf_kernels.packed import FORMATS, PackedExperts
from moeconf_kernels.packed.formats import as_float32


def decode_into_model(source: Source, checkpoint: Checkpoint, model: Any) -> Tensor | None:
    """transformers has loaded the bare codes. Returns the scales, if they still fit the weight."""
    weight = model.get_parameter(source.name)
    tensors, scales = checkpoint.read(source.all_keys), None
    for key, codes in tensors.items():
        if is_fp8(codes.dtype):
            (scales,) = checkpoint.read([source.fp8_scales_of(key, checkpoint)]).values()
            with naming(key):
                tensors[key] = _decode(codes.to(weight.device), scales, weight.dtype)
    for name, values in source.convert(tensors, model).items():
        model.get_parameter(name).data.copy_(values)
    return scales.clone() if scales is not None and source.converter is None else None


def encode_if_unchanged(weight: Tensor, scales: Tensor) -> Tensor | None:
    """The codes that decode to exactly this weight, unless training or a merge has changed it.

    Decoding rounded each value by far less than the gap between two codes.
    """
    form = FORMATS["fp8"]
    rows, columns = weight.shape[-2:]
    if scales.shape[-2:] != form.scales_shape((1, rows, columns), 1)[1:]:
        return None
    factors = as_float32(scales.to(weight.device))
    factors = factors.repeat_interleave(form.block_rows, dim=-2)[..., :rows, :]
    factors = factors.repeat_interleave(form.block_columns, dim=-1)[..., :columns]
    levels = (weight / factors).nan_to_num_(0).clamp_(-form.largest_level, form.largest_level)
    codes = levels.to(torch.float8_e4m3fn)
    return codes.cpu() if torch.equal(_decode(codes, scales, weight.dtype), weight) else None


def _decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if codes.dim() < 2 or scales.dim() != codes.dim():
        raise ValueError("it is in FP8, but has no scale for each block of 128 x 128")
    stacked = [each.to(codes.device).reshape(-1, *each.shape[-2:]) for each in (codes, scales)]
    return PackedExperts("fp8", stacked[0], stacked[1], dtype).dequantize().reshape(codes.shape)
