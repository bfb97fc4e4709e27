"""A whole job with all its models and phases, and the verdict on its memory."""

import functools
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from moeconf.config.subject import Unknown
from moeconf.diagnostics import Edit
from moeconf.model.memory import GIB
from moeconf.model.parameters import why_uncountable
from moeconf.model.phases import Phase, Role, Run, Unmodelled
from moeconf.model.phases.gpu import Models, PricedPhase, price_phase
from moeconf.model.phases.host import Node, price_host
from moeconf.model.phases.models import sample_of
from moeconf.model.phases.terms import Level, is_bounded
from moeconf.sizing.ranges import ModelRange

Verdict = Literal["over", "tight", "fits"] | None
OVER = 1.1
"""A certain peak above this share of the memory cannot fit, whatever the estimate's error."""
FULL = 0.97
"""The share of the memory that a job may need and still be said to fit."""
_OF_SOME_WEIGHT = 0.01


class Uncountable(Unknown):
    """The model has layers whose weights are not known. The name says which."""


class Cause(NamedTuple):
    """Something unknown on which a verdict hangs."""

    name: str
    is_setting: bool
    """Then `name` is the key or the field that would settle it."""


class Sizing:
    """Figures are worked out on first use. They raise `Unknown` for a job that is not valid."""

    def __init__(self, run: Run, models: Mapping[Role, ModelRange], is_whole: bool = True) -> None:
        """`is_whole` is false where the file has settings that were not read, whatever they are."""
        self.run, self.models, self.is_whole = run, models, is_whole
        self.env = models["actor"].env
        self._phases: dict[tuple[Level, int], PricedPhase] = {}
        self._models: dict[Level, Models] = {}
        self._hosts: dict[Level, Node] = {}

    def edited(self, edit: Edit, gpus: int | None = None) -> "Sizing":
        """With other fields in every model, and the same phases. This reads no file."""
        models = {role: model.edited(edit, gpus) for role, model in self.models.items()}
        return Sizing(self.run, models, self.is_whole)

    def with_expandable_segments(self) -> "Sizing":
        return Sizing(self.run._replace(expandable_segments=True), self.models, self.is_whole)

    def priced_models(self, level: Level) -> Models:
        if level not in self._models:
            for model in self.models.values():
                if obstacle := why_uncountable(model.stated):
                    raise Uncountable(obstacle)
            ranges = dict(self.models)
            ranges |= {role: each for role, each in self._copies.items() if role not in ranges}
            vision = self.run.vision
            self._models[level] = {role: m.priced(level, vision) for role, m in ranges.items()}
        return self._models[level]

    @functools.cached_property
    def _copies(self) -> dict[Role, ModelRange]:
        return {role: self.models[of].edited(edit) for role, (of, edit) in self.run.copies.items()}

    def phase(self, declared: Phase, level: Level) -> PricedPhase:
        key = (level, id(declared))
        if key not in self._phases:
            run = self.run if level == "stated" else self._run_with_open_fields
            self._phases[key] = price_phase(run, declared, self.priced_models(level), level)
        return self._phases[key]

    @functools.cached_property
    def _run_with_open_fields(self) -> Run:
        left = dict.fromkeys(each for model in self.models.values() for each in model.unmodelled)
        return self.run._replace(unmodelled=(*self.run.unmodelled, *left))

    def phases(self, level: Level = "stated") -> list[PricedPhase]:
        """One for each name, in the trainer's order."""
        fullest: dict[str, PricedPhase] = {}
        for each in (self.phase(declared, level) for declared in self.run.phases):
            if each.name not in fullest or each.needed > fullest[each.name].needed:
                fullest[each.name] = each
        return list(fullest.values())

    def fullest(self, level: Level = "stated") -> PricedPhase:
        return max(self.phases(level), key=lambda phase: phase.needed)

    def peak(self, level: Level) -> int:
        return max(phase.peak for phase in self.phases(level))

    def peak_of(self, place: str) -> int:
        """That of the phase with this name, or of the `host`. 0 if the job has no such phase."""
        if place == "host":
            return self.host().peak
        named = (phase for phase in self.run.phases if phase.name == place)
        return max((self.phase(phase, "stated").peak for phase in named), default=0)

    @functools.cached_property
    def _training(self) -> Phase:
        return next(phase for phase in self.run.phases if phase.name == "train")

    def training(self, level: Level = "stated", imbalance: float = 1.0) -> PricedPhase:
        """`imbalance` is the load of each rank's experts over the average."""
        if imbalance == 1:
            return self.phase(self._training, level)
        return price_phase(self.run, self._training, self.priced_models(level), level, imbalance)

    def host(self, level: Level = "stated") -> Node:
        if level not in self._hosts:
            self._hosts[level] = price_host(self.run, self.priced_models(level), level)
        return self._hosts[level]

    def is_within(self, capacity: float, level: Level = "high") -> bool:
        """Whether no phase needs more. What has no upper bound is left out."""
        likeliest_first = sorted(self.run.phases, key=lambda phase: phase.name != "train")
        return all(self.phase(phase, level).needed <= capacity for phase in likeliest_first)

    def host_is_within_bounds(self, level: Level = "high") -> bool:
        limit = self.env.host_memory
        return limit is None or self.host(level).needed <= FULL * limit * GIB

    def is_within_bounds(self) -> bool:
        """Whether the GPUs and the host have room for all that has an upper bound."""
        capacity = self.env.capacity
        has_room = capacity is None or self.is_within(FULL * capacity)
        return has_room and self.host_is_within_bounds()

    @functools.cached_property
    def verdict(self) -> Verdict:
        capacity = self.env.capacity
        if capacity is None or self.undecided:
            return None
        if not self.is_within(FULL * capacity, "low"):
            is_over = self.is_whole and self.peak("certain") > OVER * capacity
            return "over" if is_over else "tight"
        fits = self.is_whole and not self.unbounded and self.is_within(FULL * capacity)
        return "fits" if fits else None

    @functools.cached_property
    def host_verdict(self) -> Verdict:
        limit = self.env.host_memory
        if limit is None or self.undecided:
            return None
        if not self.host_is_within_bounds("low"):
            is_over = self.is_whole and self.host("certain").peak > OVER * limit * GIB
            return "over" if is_over else "tight"
        fits = self.is_whole and not self._unbounded_on_host and self.host_is_within_bounds()
        return "fits" if fits else None

    @functools.cached_property
    def undecided(self) -> list[Cause]:
        """What leaves the peak with no bound at all."""
        self.priced_models("stated")
        names = (name for model in self.models.values() for name in model.ends.undecided)
        return [Cause(name, is_setting=True) for name in dict.fromkeys(names)]

    @functools.cached_property
    def _unmodelled(self) -> list[Unmodelled]:
        phases = (self.phase(declared, "high") for declared in self.run.phases)
        return list(dict.fromkeys(each for phase in phases for each in phase.unmodelled))

    @functools.cached_property
    def unbounded(self) -> list[Cause]:
        """What leaves the peak with no upper bound."""
        return self.undecided + [_cause(e) for e in self._unmodelled if not is_bounded(e)]

    @functools.cached_property
    def _unbounded_on_host(self) -> list[Cause]:
        causes = [_cause(each) for each in self.run.unmodelled_on_host if not is_bounded(each)]
        for role, model in self.models.items():
            causes += [Cause(name, is_setting=True) for name in model.ends.unbounded]
            if self.priced_models("high")[role].c.vocab_size is None:
                causes.append(Cause("vocab_size", is_setting=True))
        return self.undecided + causes

    def causes(self) -> list[Cause]:
        """The unknowns on which a verdict of None hangs, the weightiest first."""
        return self.unbounded or [
            *self._open_fields(self.peak("stated")),
            *map(_cause, self._unmodelled),
            *self._assumed_lengths(),
        ]

    def causes_on_host(self) -> list[Cause]:
        bounded = [*map(_cause, self.run.unmodelled_on_host), *self._open_fields(0)]
        return self._unbounded_on_host or bounded

    def _open_fields(self, peak: int) -> list[Cause]:
        weights = {k: v for model in self.models.values() for k, v in model.ends.weights.items()}
        ordered = sorted(weights, key=lambda name: -weights[name])
        weighty = [name for name in ordered if weights[name] > _OF_SOME_WEIGHT * peak]
        return [Cause(name, is_setting=True) for name in weighty or ordered[:1]]

    def _assumed_lengths(self) -> Iterator[Cause]:
        for work in filter(None, (phase.work for phase in self.run.phases)):
            for length in sample_of(self.models["actor"].stated, work.batch) if work.batch else ():
                if length.tokens is None:
                    yield Cause(length.key, is_setting=True)


def _cause(unmodelled: Unmodelled) -> Cause:
    return Cause(unmodelled.setting or unmodelled.name, is_setting=bool(unmodelled.setting))
