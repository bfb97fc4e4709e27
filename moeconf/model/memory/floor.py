"""What weights, gradients and float32 Adam would take on a GPU, whatever the job sets."""

from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.blocks.sheet import Counts, ways
from moeconf.model.dtype import working_dtype
from moeconf.model.parameters import Model


class Footprint(NamedTuple):
    """Bytes on one GPU of a pipeline stage."""

    stage: int
    parameters: int
    weights: int
    gradients: int
    optimizer: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


class _Bits(NamedTuple):
    weight: int
    gradient: int
    optimizer: int


# Adam keeps two float32 moments, and a float32 copy of narrower weights. Megatron accumulates bf16
# gradients in float32, but fp16 gradients in fp16 with a float32 copy inside the optimizer.
_BITS = {
    "bfloat16": _Bits(16, 32, 96),
    "float16": _Bits(16, 16, 128),
    "float32": _Bits(32, 32, 64),
}


def footprints(c: Subject, sharded_over: int) -> list[Footprint]:
    """Each stage's, with the optimizer distributed in a job of `sharded_over` GPUs.

    1 stands for the plain optimizer.
    """
    model = Model(c)
    held = map(model.held, model.stages())
    return [_footprint(c, stage, counts, sharded_over) for stage, counts in enumerate(held)]


def fullest(candidates: list[Footprint]) -> Footprint:
    return max(candidates, key=lambda footprint: footprint.total)


def _footprint(c: Subject, stage: int, counts: Counts, sharded_over: int) -> Footprint:
    split = ways(c)
    local = optimized = 0
    for term, count in counts.items():
        share = count // split[term.split]
        local += share
        # The optimizer's state is dealt among the GPUs that hold the same shard.
        shards = split["ep+etp" if term.split.startswith("ep") else "tp"]
        optimized += share // max(1, sharded_over // (shards * c.pipeline_model_parallel_size))
    bits = _BITS[working_dtype(c)]
    weight = 4 if c.fp4_param else 8 if c.fp8_param else bits.weight
    sizes = (local * weight, local * bits.gradient, optimized * bits.optimizer)
    return Footprint(stage, local, *(size // 8 for size in sizes))
