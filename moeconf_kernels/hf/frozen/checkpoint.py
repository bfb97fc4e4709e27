"""A checkpoint's tensors, and which of them make each of a model's weights."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.modeling_utils import load_state_dict

BLOCKS, SCALES, FP8_SCALES = "_blocks", "_scales", "_scale_inv"
"""The endings of tensors that lie beside a weight, or stand for it."""


class Checkpoint:
    """It keeps no file open, since the pages of a mapped file count as memory until it closes."""

    def __init__(self, files: Sequence[str]) -> None:
        self.headers: dict[str, Tensor] = {}
        """Each tensor's shape and dtype, on the meta device."""
        self._files: dict[str, str] = {}
        for file in map(str, files):
            for key, tensor in _mapped(file).items():
                self.headers[key], self._files[key] = tensor.to("meta"), file

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Views of the files, which stay mapped for as long as the views live."""
        by_file = defaultdict(list)
        for key in keys:
            by_file[self._files[key]].append(key)
        tensors: dict[str, Tensor] = {}
        for file, its_keys in by_file.items():
            tensors |= _mapped(file, its_keys)
        return tensors


def _mapped(file: str, keys: Sequence[str] | None = None) -> dict[str, Tensor]:
    if not file.endswith(".safetensors"):
        tensors = load_state_dict(file)
        return {key: tensors[key] for key in keys or tensors}
    with safe_open(file, framework="pt") as opened:
        return {key: opened.get_tensor(key) for key in keys or opened.keys()}


@dataclasses.dataclass
class Source:
    """The checkpoint's tensors that make one weight."""

    name: str
    """The weight's name in the model."""
    converter: Any = None
    """transformers' recipe for joining or splitting them, if they need more than a new name."""
    keys: dict[str | None, list[str]] = dataclasses.field(default_factory=dict)
    """Under the converter's patterns, such as one for the gates and one for the up projections."""
    companions: dict[str, str] = dataclasses.field(default_factory=dict)
    """By their endings."""

    @property
    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    def is_fp8(self, checkpoint: Checkpoint) -> bool:
        dtypes = (checkpoint.headers[key].dtype for key in self.all_keys)
        return any(is_fp8(dtype) for dtype in dtypes)

    def fp8_scales_of(self, key: str, checkpoint: Checkpoint) -> str:
        candidates = [key + FP8_SCALES, key.removesuffix("weight") + "scale"]
        if len(self.all_keys) == 1:  # saving may have renamed the weight, but not its scales
            candidates.append(self.companions.get(FP8_SCALES, ""))
        for candidate in candidates:
            if candidate in checkpoint.headers:
                return candidate
        raise ValueError(f"{key} is in FP8, but the checkpoint has no {candidates[0]}")

    def convert(self, tensors: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        """The weights, by name, that transformers makes of these tensors."""
        if self.converter is None:
            return {self.name: tensors[self.all_keys[0]]}
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys:
                converter.add_tensor(self.name, key, pattern, tensors[key])
        weights = converter.convert(self.name, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in weights.items()}


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def find_sources(checkpoint: Checkpoint, model: Any, names: Iterable[str]) -> list[Source]:
    """Match keys to these weights, by the rules that transformers has just used for the model."""
    rules = model._weight_conversions
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    known, prefix = dict.fromkeys(names, True), model.base_model_prefix

    sources: dict[str, Source] = {}
    for key in sorted(checkpoint.headers, key=loading.dot_natural_key):
        ending = next((each for each in (BLOCKS, SCALES, FP8_SCALES) if key.endswith(each)), "")
        stem = key.removesuffix(ending)
        name, pattern = loading.rename_source_key(stem, renamings, converters, prefix, known)
        if name not in known and stem in known:
            name, pattern = stem, None
        if name not in known:
            continue
        source = sources.setdefault(name, Source(name))
        if pattern is not None:
            source.converter = converter_of[pattern]
        if ending:
            source.companions[ending] = key
        else:
            source.keys.setdefault(pattern, []).append(key)
    return list(sources.values())
