"""The tensors of a saved model, as docs/frozen-experts.md describes them. Old ones must open."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moeconf_kernels.hf.frozen.checkpoint import BLOCKS, FP8_SCALES, SCALES
from moeconf_kernels.hf.frozen.dense import encode_if_unchanged
from moeconf_kernels.packed import FORMATS, PackedExperts


def stored_tensors(
    state: Mapping[str, Tensor], dense_scales: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    stored = dict(state)
    for name, weight in state.items():
        if isinstance(weight, PackedExperts):
            # A loader that does not know the format stops at this shape. Without the tensor, it
            # would fill the weight with random values.
            stored[name] = torch.tensor([weight.parts], dtype=torch.uint8)
            stored[name + BLOCKS], stored[name + SCALES] = _blocks_of(weight), weight.scales
        elif name in dense_scales:
            codes = encode_if_unchanged(weight, dense_scales[name])
            if codes is not None:
                stored[name], stored[name + FP8_SCALES] = codes, dense_scales[name]
    return stored


def _blocks_of(weight: PackedExperts) -> Tensor:
    form = FORMATS[weight.format]
    if form.codes_per_byte == 1:
        return weight.codes.view(form.code_dtypes[0])
    return torch.unflatten(weight.codes, 2, (-1, form.block_columns // form.codes_per_byte))
