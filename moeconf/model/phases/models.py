"""One model of a job: its state on each pipeline stage, and its passes."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from moeconf.config.subject import Subject
from moeconf.model.blocks.ends import LOGITS, padded_vocabulary
from moeconf.model.memory import Estimate, estimate, limits
from moeconf.model.memory.state import StateBytes, StateMemory, optimizer_owns_main_weights
from moeconf.model.parameters import Model
from moeconf.model.phases import Length, MicroBatch, Part, Pass, Role, StatePart, Unit, Vision
from moeconf.model.phases.terms import Level, Term, total

_WEIGHT, _GRADIENT, _OPTIMIZER = 2, 4, 12
"""The bytes of a parameter in mixed precision with Adam."""


class PricedModel:
    """Without `gpus`, the figures are the least that a job of any size needs."""

    def __init__(self, c: Subject, gpus: int | None, vision: Vision | None = None) -> None:
        self.c, self.gpus, self._vision = c, gpus, vision
        self.stages = c.pipeline_model_parallel_size
        self.model = Model(c)
        self._unmeasured = limits.unmeasured(c, self.model)
        self._estimates: dict[object, Estimate] = {}
        self._held: dict[tuple[int, bool, tuple[StatePart, ...]], list[Term]] = {}

    @functools.cached_property
    def states(self) -> list[StateBytes]:
        state = functools.cache(StateMemory(self.c, self.model, self.gpus).state)
        return [state(tuple(map(self.model.contents, rank))) for rank in self.model.stages()]

    def held(self, stage: int, parts: tuple[StatePart, ...]) -> list[Term]:
        """Some parts of the state of a stage's GPU."""
        key = (id(self.states[stage]), stage == 0, parts)  # most stages share their state
        if key not in self._held:
            self._held[key] = [term for part in parts for term in self._terms_of(stage, part)]
        return self._held[key]

    def _terms_of(self, stage: int, part: StatePart) -> Iterator[Term]:
        if part == "checkpoint":
            # The ranks that hold the same weights share the writing of them.
            share = self.size_of("whole model", stage) / self.gpus if self.gpus else 0
            yield Term("weights", "checkpoint", share)
            yield Term("optimizer", "checkpoint", total(self.held(stage, ("optimizer",))))
            return
        if part in ("main weights", "optimizer state"):
            for term in self.held(stage, ("optimizer",)):
                is_apart = term.name == "main weights" and not optimizer_owns_main_weights(self.c)
                if is_apart == (part == "main weights"):
                    yield term
            return
        for name, size in getattr(self.states[stage], part).items():
            yield self._term(part, name, size)
        if self._vision and stage == 0:
            yield Term(part, "vision tower", self._tower(self._vision, part), measured=False)

    def _tower(self, vision: Vision, part: StatePart) -> float:
        c = self.c
        ways = c.tensor_model_parallel_size if vision.split else 1
        parameters = vision.parameters / ways
        if part == "weights":
            return parameters * _WEIGHT
        if not vision.trained or c.forward_only:
            return 0
        if part == "gradients":
            return parameters * _GRADIENT
        return parameters * _OPTIMIZER * StateMemory(c, self.model, self.gpus).share_on_gpu()

    def size_of(self, unit: Unit, stage: int) -> float:
        """The bytes of a buffer's unit."""
        if unit == "rank's weights":
            return total(self.held(stage, ("weights",)))
        if unit == "whole model":
            return self._parameters * _WEIGHT
        sheets = [self.model.sheet(kind) for kind in set(self.model.kinds)]
        if unit == "largest layer":
            sizes = [sum(sheet.weights.values()) for sheet in sheets]
        else:
            sizes = [inputs * outputs for s in sheets for _, inputs, outputs, _ in s.matrices]
        return max(padded_vocabulary(self.c) * self.c.hidden_size, *sizes) * _WEIGHT

    @functools.cached_property
    def _parameters(self) -> int:
        tower = self._vision.parameters if self._vision else 0
        return self.model.backbone().total() + self.model.mtp().total() + tower

    def working(self, work: Pass, level: Level, imbalance: float = 1.0) -> list[list[Term]]:
        """For each stage, the activations and the temporary tensors of a pass."""
        changes = pass_fields(self.c, work, level)
        key = (*changes.items(), work.loss, imbalance)
        if key not in self._estimates:
            c = self.c.replacing(changes)
            self._estimates[key] = estimate(c, self.gpus, imbalance, work.loss)
            if work.trains and "states" not in vars(self):  # spares working them out again
                self.states = [stage.state for stage in self._estimates[key].stages]
        return [
            [self._of_pass(work, part, name, size) for part, name, size in stage.working_terms()]
            for stage in self._estimates[key].stages
        ]

    def offloaded_activations(self, work: Pass, level: Level, stage: int) -> float:
        c = self.c
        if not work.trains or not (c.fine_grained_activation_offloading or c.cpu_offloading):
            return 0
        found = estimate(c.replacing(pass_fields(c, work, level)), self.gpus)
        return sum(count * one.offloaded for count, one in found.stages[stage].in_flight)

    def _of_pass(self, work: Pass, part: Part, name: str, size: float) -> Term:
        if work.loss is not None and name == LOGITS:
            return Term(part, name, size, work.loss.measured)
        if not work.trains:
            return Term(part, name, size, measured=False)
        return self._term(part, name, size)

    def _term(self, part: Part, name: str, size: float) -> Term:
        for unmeasured in self._unmeasured:
            if unmeasured.covers(part, name):
                return Term(part, name, size, measured=False)
        return Term(part, name, size)


def pass_fields(c: Subject, work: Pass, level: Level) -> dict[str, Any]:
    """The fields with which Megatron's own loop would run this pass."""
    fields: dict[str, Any] = {"forward_only": True} if not work.trains else {}
    batch = work.batch
    if batch is None:
        if level == "certain" and c.max_tokens_per_gpu:
            fields |= {"max_tokens_per_gpu": None, "seq_length": None}
        return fields
    length = sum(_tokens(part, level) for part in sample_of(c, batch))
    samples, budget = batch.samples, batch.budget
    if samples is None and budget is None:
        samples, budget = c.micro_batch_size, c.max_tokens_per_gpu
    sequences = 2 if batch.pairs else 1
    if budget and level != "certain":  # a budget is a cap too
        budget = max(budget, math.ceil(sequences * length / c.context_parallel_size))
    elif budget:
        samples, budget = 1, None
    in_a_step = c.global_batch_size and c.global_batch_size * sequences
    return fields | {
        "seq_length": length or None,
        "micro_batch_size": (samples or 1) * sequences,
        "max_tokens_per_gpu": budget,
        "global_batch_size": in_a_step if work.trains else None,
    }


def sample_of(c: Subject, batch: MicroBatch) -> tuple[Length, ...]:
    return batch.sample or (Length("seq_length", c.seq_length),)


def _tokens(length: Length, level: Level) -> int:
    if length.tokens is None:
        return (length.assumed or 0) if level == "high" else 0
    return 0 if level == "certain" and length.is_cap else length.tokens


def named(role: Role, term: Term) -> Term:
    """A term of any model but the actor says whose it is."""
    return term if role == "actor" else term._replace(name=f"{role}: {term.name}")
