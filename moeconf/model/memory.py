"""The memory that weights, gradients and Adam's state take on a GPU. Activations come on top."""

from collections.abc import Hashable
from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.dtype import working_dtype
from moeconf.model.layers import stages
from moeconf.model.parameters import Counts, Model

GIB = 2**30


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


def keeps_full_adam(c: Subject) -> bool:
    """Whether the job, as far as it says, keeps all that `footprints` counts."""
    return (
        c.optimizer in (None, "adam")
        and c.finetuning_type in (None, "full")
        and not (c.use_megatron_fsdp or c.use_torch_fsdp2)
        and not (c.optimizer_cpu_offload or c.use_precision_aware_optimizer)
    )


def footprints(c: Subject, sharded_over: int | None) -> list[Footprint]:
    """Each stage's, with the optimizer distributed in a job of `sharded_over` GPUs.

    1 stands for the plain optimizer, and None for a job so large that its state vanishes.
    """
    model, found = Model(c), []
    alike: dict[Hashable, Footprint] = {}
    for stage, chunks in enumerate(stages(c)):
        if (signature := model.signature(chunks)) not in alike:
            alike[signature] = _footprint(c, stage, model.held(chunks), sharded_over)
        found.append(Footprint(stage, *alike[signature][1:]))
    return found


def fullest(candidates: list[Footprint]) -> Footprint:
    return max(candidates, key=lambda footprint: footprint.total)


def _footprint(c: Subject, stage: int, counts: Counts, sharded_over: int | None) -> Footprint:
    experts = c.expert_model_parallel_size
    ways = {
        "none": 1,
        "tp": c.tensor_model_parallel_size * c.gtp_weight_remat_size,
        "ep": experts,
        "ep+etp": experts * c.expert_tensor_parallel_size * c.expert_gtp_weight_remat_size,
    }
    local = optimized = 0
    for term, count in counts.items():
        share = count // ways[term.split]
        local += share
        if sharded_over is not None:
            # The optimizer's state is dealt among the GPUs that hold the same shard.
            shards = ways["ep+etp" if term.split.startswith("ep") else "tp"]
            optimized += share // max(1, sharded_over // (shards * c.pipeline_model_parallel_size))
    bits = _BITS[working_dtype(c)]
    weight = 4 if c.fp4_param else 8 if c.fp8_param else bits.weight
    sizes = (local * weight, local * bits.gradient, optimized * bits.optimizer)
    return Footprint(stage, local, *(size // 8 for size in sizes))
