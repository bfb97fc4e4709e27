"""A model's weights as the two formats name them: whole in torch_dist, and by rank in torch."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from moeconf.config.subject import Subject, Unknown, exactly
from moeconf.model.layers import Chunk
from moeconf.model.stored.weights import EXPERTS, ModelWeights, Part, Weight

_MOST_SHARDS = 200_000
_AROUND_AN_MTP_LAYER = ("enorm.", "hnorm.", "eh_proj.", "final_layernorm.")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    weight: Weight


class Shard(NamedTuple):
    """A rank's part of a weight."""

    name: str
    """As its module has it, where layers and experts count from the rank's first."""
    shape: tuple[int, ...]
    holds: tuple[str, int]
    """The weight's name in the whole model, and the expert's number on the rank."""
    weight: Weight

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole_names(self) -> tuple[str, str]:
        """In a distributed checkpoint that numbers its layers, and in one that stacks them."""
        name = self.holds[0]
        return name, re.sub(r"^decoder\.layers\.\d+\.", "decoder.layers.", name)


def stacks_layers(c: Subject) -> bool:
    """Whether a distributed checkpoint has one tensor for a weight of all the layers."""
    patterns = (c.moe_layer_freq, c.linear_attention_freq)
    is_uniform = all(pattern in (None, 1) for pattern in patterns)
    return is_uniform and not (c.hetereogenous_dist_checkpoint or c.is_hybrid_model)


def whole_tensors(model: ModelWeights, is_stacked: bool) -> dict[str, Tensor]:
    """The model's entries in a distributed checkpoint."""
    c, tensors = model.c, {}
    for part in model.whole():
        stacked = is_stacked and part.block == "decoder"
        for weight in part.weights:
            shape = (c.num_moe_experts or 1, *weight.shape) if weight.of_experts else weight.shape
            name = _whole_name(part, weight, None if stacked else part.number)
            tensors[name] = Tensor((c.num_layers, *shape) if stacked else shape, weight)
    return tensors


def _whole_name(part: Part, weight: Weight, number: int | None) -> str:
    name = (weight.renamed or weight.name).replace(EXPERTS, f"{EXPERTS}experts.")
    if part.block == "mtp" and not name.startswith(_AROUND_AN_MTP_LAYER):
        name = f"transformer_layer.{name}"
    return _prefix(part, number) + name


def _prefix(part: Part, number: int | None) -> str:
    if not part.block:
        return ""
    return f"{part.block}.layers." if number is None else f"{part.block}.layers.{number}."


def shards_of(model: ModelWeights, chunk: Chunk) -> list[Shard]:
    """What one rank has of a chunk, in the order of its parameters."""
    c, shards = model.c, []
    experts = exactly(c.num_moe_experts, c.expert_model_parallel_size) if c.num_moe_experts else 0
    if experts * len(chunk.layers) > _MOST_SHARDS:
        raise Unknown("layers")
    for part in model.parts(chunk):
        number = part.number - chunk.layers.start if part.block == "decoder" else part.number
        for weight, name, expert in _in_order(c, part.weights, experts):
            holds = (_whole_name(part, weight, part.number), expert)
            shards.append(Shard(_prefix(part, number) + name, _cut(c, weight), holds, weight))
    return shards


def _in_order(c: Subject, weights: list[Weight], experts: int) -> Iterator[tuple[Weight, str, int]]:
    routed = [weight for weight in weights if weight.of_experts]
    for weight in weights:
        if not weight.of_experts:
            yield weight, weight.name, 0
        elif weight is routed[0]:
            yield from _grouped(routed, experts) if is_grouped(c) else _sequential(routed, experts)


def is_grouped(c: Subject) -> bool:
    """Without Transformer Engine, the experts are sequential whatever is asked."""
    return bool(c.num_moe_experts and c.moe_grouped_gemm and c.transformer_impl != "local")


def _grouped(weights: list[Weight], experts: int) -> Iterator[tuple[Weight, str, int]]:
    for layer in ("linear_fc1", "linear_fc2"):
        for expert in range(experts):
            for weight in weights:
                if layer in weight.name:
                    yield weight, f"{weight.name}{expert}", expert


def _sequential(weights: list[Weight], experts: int) -> Iterator[tuple[Weight, str, int]]:
    for expert in range(experts):
        for weight in weights:
            yield weight, weight.name.replace(EXPERTS, f"{EXPERTS}local_experts.{expert}."), expert


def _cut(c: Subject, weight: Weight) -> tuple[int, ...]:
    ranks = c.expert_tensor_parallel_size if weight.of_experts else c.tensor_model_parallel_size
    return tuple(
        size // ranks if axis == weight.split else size for axis, size in enumerate(weight.shape)
    )
