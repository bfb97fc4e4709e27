"""One model of a job, at each end of the range that its open fields leave."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.config.catalog import declared
from moeconf.config.subject import Recorder, Subject, Unknown
from moeconf.config.typecheck import admits
from moeconf.diagnostics import Edit
from moeconf.engine import Job, Target, evaluate
from moeconf.environment import Environment
from moeconf.model import grids, layers
from moeconf.model.memory import estimate, limits
from moeconf.model.parameters import why_uncountable
from moeconf.model.phases import PARTS, Unmodelled, Vision
from moeconf.model.phases.models import PricedModel
from moeconf.model.phases.terms import Level
from moeconf.releases import release, stated_version
from moeconf.rules.edits import LAYOUT, PP, VPP, layout_text
from moeconf.sizing import choices

_FEW = 2
_ANY_SPLIT = Unmodelled("the split of the layers", 0, PARTS, less=0.1, more=1, setting=LAYOUT)
"""No stage is taken to get more than twice its even share."""
_ANY_INTERLEAVING = Unmodelled("virtual stages", 0, ("activations",), more=1, setting=VPP)


class Ends(NamedTuple):
    """The values that the open fields take at each level."""

    edits: Mapping[Level, Edit]
    weights: Mapping[str, float]
    """How far each open field moves the peak, in bytes."""
    unbounded: tuple[str, ...] = ()
    """Open sizes that can raise the peak without limit."""
    undecided: tuple[str, ...] = ()
    """Open fields that can also lower it by any amount."""


class ModelRange:
    def __init__(
        self,
        job: Job,
        env: Environment,
        resolved: Mapping[str, Any] | None = None,
        parent: "ModelRange | None" = None,
    ) -> None:
        """`job.values` include those that stand in for `job.open`. `resolved` saves deriving them,
        and `parent` saves finding the ends of the range."""
        self._job, self.env, self._resolved, self._parent = job, env, resolved, parent
        self._priced: dict[object, PricedModel] = {}

    def edited(self, edit: Edit, gpus: int | None = None) -> "ModelRange":
        """With other values for some fields. No file is read, and no rule runs."""
        job = self._job
        job = job._replace(values={**job.values, **edit}, open=job.open.difference(edit))
        env = dataclasses.replace(self.env, gpus=gpus) if gpus else self.env
        return ModelRange(job, env, parent=self)

    @functools.cached_property
    def stated(self) -> Subject:
        """The job as `explain` shows it."""
        if self._resolved is not None:
            return Subject.resolved(self._resolved, self.env)
        return self._subject({})

    def priced(self, level: Level, vision: Vision | None) -> PricedModel:
        edit = {} if level == "stated" else self.ends.edits[level]
        c = self._subject(edit) if edit else self.stated
        gpus = self.env.gpus
        if gpus is None and level in ("stated", "high"):  # a larger job needs no more on a GPU
            gpus = grids.fewest_gpus(c)
        key = (repr(edit), gpus, vision)
        if key not in self._priced:
            self._priced[key] = PricedModel(c, gpus, vision)
        return self._priced[key]

    @functools.cached_property
    def unmodelled(self) -> tuple[Unmodelled, ...]:
        """What the open fields leave, beside the values in `ends`."""
        c, open_fields = self.stated, self._job.open
        found = [Unmodelled(f"any {name}", setting=name) for name in self.ends.unbounded]
        if c.pipeline_model_parallel_size > 1 and not c.pipeline_model_parallel_layout:
            has_edges = any(getattr(c, name) for name in (*layers.EDGES, *layers.COUNTED))
            if open_fields.intersection(choices.SPLIT_FIELDS) and not has_edges:
                found.append(_ANY_SPLIT)
            if VPP in open_fields:
                found.append(_ANY_INTERLEAVING)
        return tuple(found)

    @functools.cached_property
    def ends(self) -> Ends:
        if self._parent is None:
            return self._find_ends()
        ends, before, now = self._parent.ends, self._parent._job.open, self._job.open
        edits = {
            level: {
                name: value for name, value in edit.items() if name in now or name not in before
            }
            for level, edit in ends.edits.items()
        }
        return Ends(
            edits,
            ends.weights,
            tuple(name for name in ends.unbounded if name in now),
            tuple(name for name in ends.undecided if name in now),
        )

    def _find_ends(self) -> Ends:
        c, open_fields = self.stated, self._job.open
        others = self._read_by_the_estimate(open_fields - choices.COVERED)
        switches = [name for name in others if admits(declared(name).shape, True)]
        unbounded = [name for name in others if name in choices.LEAST]
        if undecided := [name for name in others if name not in switches + unbounded]:
            return _without_a_range(undecided)
        likely = [*choices.CHOICES, *(({name: False}, {name: True}) for name in switches)]
        if open_fields:
            likely += choices.parallel_sizes(c, open_fields)
        unstated = {name: None for name in choices.SIZES if name in open_fields}
        low = unstated | {name: choices.LEAST[name] for name in unbounded}
        high: dict[str, Any] = dict(unstated)
        weights = {}
        for edits in [*self._of_open_fields(likely), limits.bracketing_jobs(c)]:
            if weighed := self._weighed(edits):
                (least, lightest), (most, heaviest) = weighed[0], weighed[-1]
                low |= lightest
                high |= heaviest
                if moved := open_fields.intersection([*lightest, *heaviest]):
                    first = next(name for edit in edits for name in edit if name in moved)
                    weights[first] = most - least
        certain = dict(low)
        for edits in self._of_open_fields([*choices.UNLIKELY, choices.smallest_batch(c)]):
            certain |= edits[0]
        ends: dict[Level, Edit] = {"certain": certain, "low": low, "high": high}
        if len(weights) > _FEW and not all(map(self._can_be_priced, ends.values())):
            return _without_a_range(weights)
        return Ends(ends, weights, tuple(unbounded))

    def _can_be_priced(self, edit: Edit) -> bool:
        """Values that each make a job may contradict one another."""
        try:
            self._weight(self._subject(edit))
        except Unknown:
            return False
        return True

    def _of_open_fields(self, groups: Iterable[choices.Choices]) -> Iterator[list[Edit]]:
        for group in groups:
            edits: list[Edit] = []
            for edit in group:
                kept = {name: value for name, value in edit.items() if name in self._job.open}
                if kept and kept not in edits:
                    edits.append(kept)
            if edits:
                yield edits

    def _read_by_the_estimate(self, fields: frozenset[str]) -> list[str]:
        reads: dict[str, None] = {}
        if fields:
            recorder = Recorder(self.stated, reads)
            estimate(recorder, self.env.gpus)
            limits.unmodelled(recorder)
        return [name for name in reads if name in fields]

    def _weighed(self, edits: Iterable[Edit]) -> list[tuple[float, Edit]]:
        """The edits that can be priced, and the job as it is, the lightest first."""
        weighed: list[tuple[float, Edit]] = []
        for edit in edits:
            if any(getattr(self.stated, name, None) != value for name, value in edit.items()):
                with contextlib.suppress(Unknown):
                    weighed.append((self._weight(self._subject(edit)), edit))
        if weighed:
            weighed.insert(0, (self._stated_weight, {}))
        return sorted(weighed, key=lambda pair: pair[0])

    @functools.cached_property
    def _stated_weight(self) -> float:
        return self._weight(self.stated)

    def _weight(self, c: Subject) -> float:
        """The mean of the stages' peaks, so that a field counts whichever stage it acts on."""
        if obstacle := why_uncountable(c):
            raise Unknown(obstacle)
        stages, unmodelled = estimate(c, self.env.gpus).stages, limits.unmodelled(c)
        size = 0.0
        for stage in stages:
            size += stage.peak
            size += sum(each.more * getattr(stage, p) for each in unmodelled for p in each.parts)
        return size / len(stages)

    def _subject(self, edit: Edit) -> Subject:
        job = self._job
        values = {**job.values, **edit}
        targeted = release(stated_version(values, self.env))
        found = evaluate(Job(job.cls, values), targeted, Target(self.env), rules=False).values
        c = Subject.resolved(found, self.env)
        return _with_any_split(c) if job.open.intersection([PP, *choices.SPLIT_FIELDS]) else c


def _without_a_range(undecided: Iterable[str]) -> Ends:
    return Ends({"certain": {}, "low": {}, "high": {}}, {}, undecided=tuple(undecided))


def _with_any_split(c: Subject) -> Subject:
    """Where the layers do not divide over the stages, deal them out as evenly as they go."""
    try:
        layers.stages(c)
    except Unknown:
        chunks = c.pipeline_model_parallel_size * (c.virtual_pipeline_model_parallel_size or 1)
        if chunks > 1:
            few, more = divmod(c.num_layers, chunks)
            counts = [few] * (chunks - more) + [few + 1] * more
            return c.replacing({LAYOUT: layout_text(counts, c.mtp_num_layers or 0)})
    return c
