"""Read and write the state dict of Megatron's `MoELayer`."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from moeconf import TransformerConfig
from moeconf_kernels.layer.parallel.share import Share

Layout = Literal["sequential", "grouped"]
_EXPERT_KEYS: dict[str, str] = {
    "sequential": "experts.local_experts.{expert}.{linear}.{kind}",
    "grouped": "experts.{linear}.{kind}{expert}",
}
_EXPERT_PARTS = {
    "w1": {"linear": "linear_fc1", "kind": "weight"},
    "b1": {"linear": "linear_fc1", "kind": "bias"},
    "w2": {"linear": "linear_fc2", "kind": "weight"},
    "b2": {"linear": "linear_fc2", "kind": "bias"},
}
_RENAMED = {
    "shared_experts.w1": "shared_experts.linear_fc1.weight",
    "shared_experts.w2": "shared_experts.linear_fc2.weight",
    "latent.down.": "fc1_latent_proj.",
    "latent.norm.": "fc2_norm.",
    "latent.up.": "fc2_latent_proj.",
}
_WRAPPERS = {"base_layer", "original_module", "parametrizations"}
"""Under these names, PEFT and torch keep what they have wrapped."""
_MOST_KEYS_SHOWN = 6


class _Layer(Protocol):
    """What this module needs of `MoELayer`."""

    config: TransformerConfig
    share: Share

    @property
    def experts(self) -> nn.Module: ...
    def named_parameters(self) -> Iterator[tuple[str, Tensor]]: ...
    def named_buffers(self) -> Iterator[tuple[str, Tensor]]: ...


class _Entry(NamedTuple):
    key: str
    tensor: Tensor
    part: str | None = None
    """For one expert's matrix or bias, the stacked parameter that it belongs to."""


def export_state(layer: _Layer, layout: Layout | None) -> dict[str, Tensor]:
    _require_unwrapped(layer)
    layout = layout or ("grouped" if layer.config.moe_grouped_gemm else "sequential")
    if layout not in _EXPERT_KEYS:
        raise ValueError(f"layout {layout!r} is none of {', '.join(_EXPERT_KEYS)}")
    state = {}
    for key, tensor, part in _entries(layer, layout, first=0):
        block = _interleaving(layer, layout, part)
        state[key] = _swap_blocks(tensor, (2, -1, block)) if block else tensor
    return state


def load_state(layer: _Layer, given: Mapping[str, Any]) -> None:
    """Nothing is written unless all of `given` fits."""
    _require_unwrapped(layer)
    state = _unstacked({k: v for k, v in given.items() if not k.endswith("_extra_state")})
    sequential = any(key.startswith("experts.local_experts.") for key in state)
    layout: Layout = "sequential" if sequential else "grouped"
    share = layer.share
    everyone = set(_expert_keys(layer, layout, range(share.total)))
    # The state of the whole layer serves every rank; that of one rank numbers its experts from 0.
    whole = everyone <= state.keys()
    entries = list(_entries(layer, layout, first=share.experts.start if whole else 0))
    _check_keys({entry.key for entry in entries} | (everyone if whole else set()), set(state))

    values = [_fitted(layer, layout, entry, state[entry.key]) for entry in entries]
    for entry, value in zip(entries, values, strict=True):
        entry.tensor.copy_(value)


def _require_unwrapped(layer: _Layer) -> None:
    for name, _ in layer.named_parameters():
        first, *rest = parts = name.split(".")
        if _WRAPPERS.intersection(parts) or (first == "experts" and rest[0] not in _EXPERT_PARTS):
            raise ValueError(
                f"Megatron's state dict has no place for {name}, which an adapter or another "
                "wrapper has added. Load before wrapping the layer, and export after unwrapping "
                "it, as PEFT's merge_and_unload() does."
            )


def _entries(layer: _Layer, layout: Layout, first: int) -> Iterator[_Entry]:
    for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
        if tensor.is_meta or type(tensor.data) is not Tensor:
            raise ValueError(
                f"{name} is on the meta device or sharded by FSDP; Megatron's state dict needs a "
                "layer that holds its own weights"
            )
        if not name.startswith("experts."):
            ours = next((start for start in _RENAMED if name.startswith(start)), None)
            yield _Entry(name.replace(ours, _RENAMED[ours]) if ours else name, tensor.detach())
    for part, stacked in layer.experts.named_parameters():
        for expert, tensor in enumerate(stacked.detach(), first):
            key = _EXPERT_KEYS[layout].format(expert=expert, **_EXPERT_PARTS[part])
            yield _Entry(key, tensor, part)


def _expert_keys(layer: _Layer, layout: Layout, experts: range) -> Iterator[str]:
    for part, _ in layer.experts.named_parameters():
        for expert in experts:
            yield _EXPERT_KEYS[layout].format(expert=expert, **_EXPERT_PARTS[part])


def _unstacked(state: dict[str, Any]) -> dict[str, Any]:
    """Split the tensors that `moe_single_grouped_weight` and `_bias` leave unnumbered."""
    for words in _EXPERT_PARTS.values():
        key = _EXPERT_KEYS["grouped"].format(expert="", **words)
        if key in state and f"{key}0" not in state:
            state |= {f"{key}{expert}": tensor for expert, tensor in enumerate(state.pop(key))}
    return state


def _check_keys(expected: set[str], found: set[str]) -> None:
    problems = []
    for kind, keys in ("missing", expected - found), ("unexpected", found - expected):
        if keys:
            hidden = len(keys) - _MOST_KEYS_SHOWN
            shown = ", ".join(sorted(keys)[:_MOST_KEYS_SHOWN])
            problems.append(f"{kind} keys: {shown}" + (f" and {hidden} more" if hidden > 0 else ""))
    if problems:
        raise ValueError(f"the state dict does not fit this layer; {'; '.join(problems)}")


def _fitted(layer: _Layer, layout: Layout, entry: _Entry, value: Any) -> Tensor:
    key, target, part = entry
    share = layer.share
    shapes = {tuple(target.shape)}
    if part is not None:
        shapes.add(share.whole_shape(part, target[None])[1:])
    if not isinstance(value, Tensor) or tuple(value.shape) not in shapes:
        found = f"has shape {list(value.shape)}" if torch.is_tensor(value) else "is no tensor"
        raise ValueError(f"{key} {found}; this layer needs {list(target.shape)}")
    tensor = value.detach()
    if block := _interleaving(layer, layout, part):
        tensor = _swap_blocks(tensor, (-1, 2, block))
    if part is not None and tensor.shape != target.shape:
        tensor = share.etp_slice(part, tensor[None])[0]
    return tensor


def _interleaving(layer: _Layer, layout: Layout, part: str | None) -> int | None:
    """Megatron's grouped experts may alternate blocks of so many gate and linear rows."""
    applies = layout == "grouped" and part in ("w1", "b1") and layer.config.gated_linear_unit
    return layer.config.moe_mlp_glu_interleave_size if applies else None


def _swap_blocks(rows: Tensor, blocks: tuple[int, int, int]) -> Tensor:
    return torch.unflatten(rows, 0, blocks).transpose(0, 1).flatten(0, 2)
