"""The host memory of a job's fullest node. No measurement stands behind any of it."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from moeconf.model.memory import GIB
from moeconf.model.phases import Buffer, Held, Part, PhaseName, Run, Unmodelled
from moeconf.model.phases.gpu import Models, stages_beside
from moeconf.model.phases.models import PricedModel, named
from moeconf.model.phases.terms import Level, Term, at_level, total

_PROCESS = 4 * GIB
"""Python, torch, the CUDA libraries and the data loader of one process."""
_ROUNDING = "rounding of pinned memory"
_FLOAT32 = 4


class Node(NamedTuple):
    """A node in the phase in which it is fullest."""

    phase: PhaseName
    terms: list[Term]
    gpus: int
    unmodelled: tuple[Unmodelled, ...]
    allowance: float

    @property
    def peak(self) -> int:
        return int(total(self.terms))

    @property
    def needed(self) -> int:
        return int(self.peak * (1 + self.allowance))


def price_host(run: Run, models: Models, level: Level) -> Node:
    actor = models["actor"]
    device = actor.c.env.accelerator
    per_node = run.gpus_per_node or (device.gpus_per_host if device else 8)
    gpus = actor.gpus or per_node * actor.stages
    per_node = min(per_node, gpus)
    lasting = [held for phase in run.phases for held in phase.on_host if _lasts(held)]
    engine, nodes = _of_the_engine(run, actor), []
    for phase in run.phases:
        copies = _distinct([*run.on_host, *lasting, *phase.on_host])
        buffers = [*run.host_buffers, *phase.host_buffers]
        once = [_buffer(each, models, 0) for each in buffers if each.once_a_node]
        ranks = [
            [*_of_a_rank(run, copies, buffers, models, stage, level), *engine]
            for stage in range(actor.stages)
        ]
        sizes = list(map(total, ranks))
        fullest = max(
            _mixes(gpus, actor.stages, per_node),
            key=lambda mix: sum(sizes[stage] * count for stage, count in mix.items()),
        )
        terms = [
            term._replace(size=term.size * count, measured=False)
            for stage, count in fullest.items()
            for term in ranks[stage]
        ]
        terms = at_level(terms + once, run.unmodelled_on_host, level)
        nodes.append(Node(phase.name, terms, per_node, run.unmodelled_on_host, run.host_allowance))
    return max(nodes, key=lambda node: node.peak)


def _lasts(held: Held) -> bool:
    return held.pinned in ("each tensor", "each buffer")


def _distinct(copies: list[Held]) -> list[Held]:
    """One entry for each part of each copy."""
    each = {
        (held.role, held.name, part): held._replace(parts=(part,))
        for held in copies
        for part in held.parts
    }
    return list(each.values())


def _mixes(gpus: int, stages: int, per_node: int) -> Iterator[dict[int, int]]:
    """For each kind of node, how many ranks of each stage it has. A stage's ranks are in a row."""
    per_stage = max(1, gpus // stages)
    firsts = {stage * per_stage // per_node for stage in range(stages)}
    for node in firsts | {node + 1 for node in firsts}:
        start, end = node * per_node, min((node + 1) * per_node, per_stage * stages)
        yield {
            stage: min(end, (stage + 1) * per_stage) - max(start, stage * per_stage)
            for stage in range(start // per_stage, math.ceil(end / per_stage))
            if start < end
        }


def _of_a_rank(
    run: Run,
    copies: list[Held],
    buffers: list[Buffer],
    models: Models,
    stage: int,
    level: Level,
) -> Iterator[Term]:
    actor = models["actor"]

    def own_stage(model: PricedModel) -> int:
        return stages_beside(stage, actor.stages, model)[0]

    yield Term("transient", "processes", _PROCESS)
    for role, model in models.items():
        yield from (named(role, term) for term in _offloaded_optimizer(model, own_stage(model)))
    for held in copies:
        yield from _copy(held, models[held.role], own_stage(models[held.role]))
    for buffer in buffers:
        if not buffer.once_a_node:
            yield _buffer(buffer, models, own_stage(models[buffer.role]))
    for work in filter(None, (each.work for each in run.phases)):  # they are pinned, and so stay
        model = models[work.role]
        size = model.offloaded_activations(work, level, own_stage(model))
        yield Term("activations", "offloaded activations", size)


def _of_the_engine(run: Run, actor: PricedModel) -> list[Term]:
    """For each GPU. The engine keeps the pinned copy of its weights from one sleep to the next."""
    if not (run.rollout and run.rollout.colocated):
        return []
    from moeconf.model.rollout.pricing import engine_memory

    asleep = engine_memory(run.rollout, actor, "asleep", actor.c.env.capacity, 0)
    weights = Term("weights", "engine's weights", asleep.on_host)
    return [weights, Term("transient", "processes", _PROCESS)]


def _offloaded_optimizer(model: PricedModel, stage: int) -> Iterator[Term]:
    state = model.states[stage]
    if state.offloaded:
        gradients = state.offloaded * _FLOAT32  # each is pinned by itself
        yield Term("optimizer", "offloaded optimizer", state.on_host + gradients)
        yield Term("transient", _ROUNDING, gradients * _rounding_of_tensors(model))


def _copy(held: Held, model: PricedModel, stage: int) -> Iterator[Term]:
    (part,) = held.parts
    terms = [term for term in model.held(stage, held.parts) if term.name != "dummy gradients"]
    size = total(terms)
    name = " ".join(filter(None, [held.name, part]))
    kind: Part = part if part in ("weights", "gradients") else "optimizer"
    yield named(held.role, Term(kind, name, size))
    if held.pinned == "each tensor":
        yield Term("transient", _ROUNDING, size * _rounding_of_tensors(model))
    elif held.pinned == "each buffer":
        buffers = _flat_buffers(model, stage, size)
        yield Term("transient", _ROUNDING, sum(map(_rounded_up, buffers)) - size)


def _flat_buffers(model: PricedModel, stage: int, size: float) -> list[float]:
    """Megatron has one for the experts and one for the rest, in each virtual stage."""
    weights = model.states[stage].weights
    of_experts = weights["routed experts"] / (sum(weights.values()) or 1)
    if model.c.expert_model_parallel_size == 1:
        of_experts = 0
    chunks = model.c.virtual_pipeline_model_parallel_size or 1
    return [size * of_experts / chunks, size * (1 - of_experts) / chunks] * chunks


@functools.lru_cache(maxsize=4)
def _rounding_of_tensors(model: PricedModel) -> float:
    """What rounding each matrix up adds, as a share. Shards and dtypes scale by powers of two."""
    exact = rounded = 0.0
    for kind in set(model.model.kinds):
        for _, inputs, outputs, copies in model.model.sheet(kind).matrices:
            exact += copies * inputs * outputs
            rounded += copies * _rounded_up(inputs * outputs)
    return rounded / exact - 1 if exact else 0


def _rounded_up(size: float) -> float:
    return 2.0 ** math.ceil(math.log2(size)) if size >= 1 else size


def _buffer(buffer: Buffer, models: Models, stage: int) -> Term:
    unit = 1 if buffer.unit == "bytes" else models[buffer.role].size_of(buffer.unit, stage)
    return Term("transient", buffer.name, buffer.times * unit, measured=False)
