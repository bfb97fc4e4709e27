"""Changes that may make a job fit, in settings that its file can hold and its trainer reads."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from moeconf.config.subject import Unknown
from moeconf.diagnostics import Edit
from moeconf.engine import Target, evaluate
from moeconf.jobs import FileJob
from moeconf.model.grids import fewest_gpus
from moeconf.model.phases import COSTS, Cost, Lever
from moeconf.readers.changes import SetOption
from moeconf.releases import release, stated_version
from moeconf.rules.launch.savings import savings
from moeconf.sizing.runs import sizing_of_job
from moeconf.sizing.whole import Sizing
from moeconf.syntax.limits import Refusal


class Change(NamedTuple):
    cost: Cost
    edit: Edit
    lever: Lever | None = None
    """None for a change of Megatron's own fields."""


class Trials:
    """Tries changes on one run of a file."""

    def __init__(
        self,
        jobs: Sequence[FileJob],
        lead: FileJob,
        reread: Callable[[Edit], Sequence[FileJob]],
        ignore: frozenset[str],
    ) -> None:
        """`jobs` are all of the file's, as it stands, and `lead` is the run's actor."""
        self._jobs, self._lead, self._reread, self._ignore = jobs, lead, reread, ignore

    @functools.cached_property
    def _known(self) -> Counter[str]:
        return self._codes(self._jobs)

    def changes(self, sizing: Sizing) -> list[Change]:
        """Proposals, the cheapest first. What each saves is yet to be seen."""
        own = [Change(lever.cost, lever.edit, lever) for lever in sizing.run.levers]
        own += _smaller_shares(sizing)
        both = own + list(self._of_megatron(sizing))
        return sorted(both, key=lambda change: COSTS.index(change.cost))

    def _of_megatron(self, sizing: Sizing) -> Iterator[Change]:
        for cost, edit in savings(sizing.models["actor"].stated):
            if sizing.run.ignores.isdisjoint(edit) and self._has_a_place(edit):
                yield Change(cost, edit)

    def _has_a_place(self, edit: Edit) -> bool:
        """Whether the file can say it. A config.json can say nothing, so any option will do."""
        changes = self._lead.changes(edit) if self._lead.write else []
        return not any(isinstance(each, SetOption) and not each.is_given for each in changes)

    def after(self, edit: Edit) -> Sizing | None:
        """The job as the edited file gives it; None if that brings a finding of its own."""
        try:
            jobs = self._reread(edit)
            if not self._codes(jobs) <= self._known:
                return None
            sizing = sizing_of_job(self._lead.name, jobs)
            sizing.training()
        except (Refusal, Unknown):
            return None
        return sizing

    def _codes(self, jobs: Sequence[FileJob]) -> Counter[str]:
        codes: Counter[str] = Counter()
        for each in jobs:
            targeted = release(stated_version(each.job.values, each.env))
            findings = evaluate(each.job, targeted, Target(each.env, self._ignore)).findings
            codes.update(finding.diagnostic.code for finding in findings)
        return codes


def _smaller_shares(sizing: Sizing) -> list[Change]:
    """A colocated engine can leave more to the trainer, as long as it still starts."""
    engine = sizing.run.rollout
    if not (engine and engine.colocated and engine.share and "share" in engine.keys):
        return []
    from moeconf.sizing.engine import would_start

    shares = (round(engine.share - cut, 2) for cut in (0.1, 0.2, 0.3))
    edits = (
        {engine.keys["share"]: share}
        for share in shares
        if share > 0 and would_start(sizing, engine._replace(share=share))
    )
    return [Change("moderate", edit, Lever(edit, "moderate", ("rollout",))) for edit in edits]


def previewed(sizing: Sizing, change: Change) -> Sizing | None:
    """A quick look at a change of fields, which reads no file. None if it is no valid job."""
    after = sizing.edited(change.edit)
    try:
        gpus = sizing.env.gpus
        if gpus and gpus % fewest_gpus(after.models["actor"].stated):
            return None
        after.training()
    except Unknown:
        return None
    return after
