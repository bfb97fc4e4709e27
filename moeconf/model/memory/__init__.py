"""The peak of `torch.cuda.max_memory_allocated` on each pipeline rank. docs/memory.md explains."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from moeconf.config.subject import Subject, Unknown
from moeconf.model import grids
from moeconf.model.blocks.sheet import Load
from moeconf.model.dtype import working_dtype
from moeconf.model.memory.activations import ChunkPass
from moeconf.model.memory.schedule import moments
from moeconf.model.memory.state import StateBytes, StateMemory, Terms
from moeconf.model.memory.workspaces import deferred_logits, workspaces
from moeconf.model.parameters import Contents, Model
from moeconf.model.phases import Loss, Part

GIB = 2**30


def in_gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


class Stage(NamedTuple):
    """Bytes on one GPU of a pipeline rank, at the moment when it is fullest."""

    stage: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    transient: int
    state: StateBytes
    in_flight: tuple[tuple[int, ChunkPass], ...]
    """For each chunk, how many micro-batches it holds, and what each has left there."""
    temporary: Terms

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.transient

    def working_terms(self) -> Iterator[tuple[Part, str, float]]:
        """The activations and the temporary tensors, term by term."""
        kept: Terms = {}
        for count, one in self.in_flight:
            for name, size in one.kept.items():
                kept[name] = kept.get(name, 0) + count * size
        yield from (("activations", name, size) for name, size in kept.items())
        yield from (("transient", name, size) for name, size in self.temporary.items())


class Estimate(NamedTuple):
    stages: list[Stage]

    @property
    def peak(self) -> int:
        return max(stage.peak for stage in self.stages)


def estimate(
    c: Subject, gpus: int | None, imbalance: float = 1.0, loss: Loss | None = None
) -> Estimate:
    """Estimate a model whose parameters can be counted, from its resolved values.

    Without `gpus`, this is the least that a job of any size needs. `imbalance` is the load of each
    rank's experts over the average, and `loss` a trainer's own. Raises `Unknown` if the layers do
    not split into stages.
    """
    model = Model(c, _load(c, imbalance, loss))
    state_memory = StateMemory(c, model, gpus)
    ranks = [tuple(map(model.contents, chunks)) for chunks in model.stages()]
    group = c.microbatch_group_size_per_vp_stage or len(ranks)
    micro_batches = _micro_batches(c, gpus, group)
    # The schedule repeats itself once the pipeline is full.
    simulated = min(micro_batches, 4 * group + micro_batches % group)
    fixed = workspaces(c, model)
    passes: dict[Contents, ChunkPass] = {}
    states: dict[tuple[Contents, ...], StateBytes] = {}
    stages = []
    for rank, chunks in enumerate(ranks):
        if chunks not in states:
            states[chunks] = state_memory.state(chunks)
            passes |= {held: ChunkPass(c, model, held) for held in set(chunks) - passes.keys()}
        state, each = states[chunks], [passes[held] for held in chunks]
        kept, in_flight, busiest = _fullest_moment(each, len(ranks) - 1 - rank, group, simulated)
        temporary = {busiest.cause: busiest.excess, "gathered by FSDP": state.gathered}
        if chunks[-1].loss:
            temporary["deferred logits"] = deferred_logits(c, model, micro_batches)
        if state.step > kept + sum(temporary.values()):
            kept, in_flight, temporary = 0, (), {"float32 copies for the step": state.step}
        temporary |= fixed
        stage = Stage(
            stage=rank,
            weights=int(sum(state.weights.values())),
            gradients=int(sum(state.gradients.values())),
            optimizer=int(sum(state.optimizer.values())),
            activations=int(kept),
            transient=int(sum(temporary.values())),
            state=state,
            in_flight=tuple(zip(in_flight, each, strict=False)),
            temporary=temporary,
        )
        stages.append(stage)
    return Estimate(stages)


def _fullest_moment(
    passes: list[ChunkPass], later_ranks: int, group: int, micro_batches: int
) -> tuple[float, tuple[int, ...], ChunkPass]:
    """The activations, the micro-batches in each chunk, and the pass at work."""
    totals = [one.total for one in passes]
    highest = -1.0
    fullest: tuple[float, tuple[int, ...], ChunkPass] = (0, (), passes[0])
    for in_flight, (forward, backward) in moments(later_ranks, len(passes), group, micro_batches):
        kept = sum(map(operator.mul, in_flight, totals))
        busiest = passes[forward if passes[forward].excess > passes[backward].excess else backward]
        if kept + busiest.excess > highest:
            highest, fullest = kept + busiest.excess, (kept, in_flight, busiest)
    return fullest


def _load(c: Subject, imbalance: float, loss: Loss | None) -> Load:
    split = c.context_parallel_size
    tokens = c.max_tokens_per_gpu or (c.seq_length or 0) * (c.micro_batch_size or 1) // split
    sequence = min(c.seq_length or tokens * split, tokens * split)
    return Load(tokens, sequence, _kernel(c), imbalance, loss)


def _kernel(c: Subject) -> str:
    """Where the target leaves the attention kernel open, the one that keeps the least."""
    if c.transformer_impl == "local" and not c.is_hybrid_model:
        return "unfused"
    if _surely_fused(c):
        return "fused"
    from moeconf.model.kernel_limits import choices  # most jobs never need the table

    others = set()
    for choice in choices(c):
        if (kernel := choice.kernel) == "fused":
            return kernel
        others.add(kernel)
    return next((kernel for kernel in ("flash", "unfused") if kernel in others), "fused")


def _surely_fused(c: Subject) -> bool:
    """The usual job, for which Transformer Engine prefers cuDNN and nothing rules it out."""
    device = c.env.accelerator
    sizes = (c.qk_head_dim + c.qk_pos_emb_head_dim, c.v_head_dim) if c.mla else (c.kv_channels,) * 2
    exact = (c.env.variables or {}).get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
    return (
        c.attention_backend in ("auto", "fused")
        and working_dtype(c) != "float32"
        and sizes in ((64, 64), (128, 128), (192, 128))
        and (device is None or device.capability in (None, (9, 0), (10, 0), (10, 3)))
        and not (exact or c.deterministic_mode or c.window_size or c.fp8_dot_product_attention)
    )


def _micro_batches(c: Subject, gpus: int | None, group: int) -> int:
    enough = 4 * max(group, c.pipeline_model_parallel_size)
    if c.max_tokens_per_gpu or c.global_batch_size is None:
        return enough
    if gpus is None:
        return group if c.virtual_pipeline_model_parallel_size else 1
    try:
        return grids.micro_batches(c, gpus) or enough
    except Unknown:  # the GPU count was assumed
        return enough
