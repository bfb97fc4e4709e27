"""What a layout may give up for memory: optimizer state on the GPU, and the trainer's levers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from moeconf.model.memory.state import offloaded_share
from moeconf.model.phases import COSTS, Lever
from moeconf.planning.job import PlannedJob
from moeconf.planning.layouts import Layout, Settings

OFFLOADED_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


class Concession(NamedTuple):
    offloaded: float
    levers: Settings = ()

    def made_in(self, layout: Layout) -> Layout:
        return layout._replace(offloaded=self.offloaded, levers=self.levers)


class Ladder(NamedTuple):
    """The concessions of one search."""

    rungs: Sequence[Concession]
    """A layout takes the first with which it fits. None is quicker than the one before."""
    utmost: Concession
    """The one that frees the most on a GPU."""
    budgets: Sequence[Settings] = ((),)
    """The token budgets for training: the file's own, and then ever smaller ones."""


class Concessions:
    """All that one job allows."""

    def __init__(self, job: PlannedJob) -> None:
        self._job = job
        self._has_host_limit = job.checked.env.host_memory is not None
        budgets: dict[int, Settings] = {}
        self._levers: list[Lever] = []
        """Those that leave training's time as it is."""
        for lever in job.checked.sizing().run.levers:
            if not lever.is_layout:
                continue
            stated = job.stated_with(lever.edit)
            if any(stated.get(name) != job.stated.get(name) for name in job.kept):
                continue
            if (tokens := stated.get("max_tokens_per_gpu")) != job.stated.get("max_tokens_per_gpu"):
                budgets[tokens or 0] = tuple(lever.edit.items())
            else:
                self._levers.append(lever)
        self._budgets = [(), *(budgets[tokens] for tokens in sorted(budgets, reverse=True))]

    def ladders(self) -> Iterator[Ladder]:
        """The second offloads less than the file does, for a host that cannot hold all of that."""
        stated = offloaded_share(self._job.alone)
        others = OFFLOADED_SHARES if self._job.may_offload else ()
        yield self._ladder([stated, *(share for share in others if share > stated)])
        if self._has_host_limit and (smaller := [share for share in others if share < stated]):
            yield self._ladder(smaller)

    def _ladder(self, shares: list[float]) -> Ladder:
        for_gpu: dict[str, Any] = {}
        for_host: dict[str, Any] = {}
        for lever in self._levers:
            (for_host if "host" in lever.lowers else for_gpu).update(lever.edit)
        sets = [for_gpu]
        if self._has_host_limit:  # then more offloading is not always more frugal
            sets = [{}, for_gpu, *(_without(for_gpu, key) for key in for_gpu), for_gpu | for_host]
        rungs = [Concession(shares[0])]
        rungs += [Concession(share, tuple(levers.items())) for share in shares for levers in sets]
        utmost = Concession(shares[-1], tuple(for_gpu.items()))
        return Ladder(list(dict.fromkeys(rungs)), utmost, self._budgets)

    def with_fewest_levers(self, layout: Layout, gpus: int) -> Layout:
        """Take back each lever that a layout can do without, or pull it less far."""
        dearest_first = sorted(self._levers, key=lambda lever: -COSTS.index(lever.cost))
        for key in dict.fromkeys(key for lever in dearest_first for key in lever.edit):
            if key not in (levers := dict(layout.levers)):
                continue
            values = [lever.edit[key] for lever in self._levers if key in lever.edit]
            milder = [levers | {key: value} for value in values[: values.index(levers[key])]]
            for fewer in (_without(levers, key), *milder):
                trial = layout._replace(levers=tuple(fewer.items()))
                memory = self._job.launched(trial, gpus).memory
                if memory and memory.is_within_bounds():
                    layout = trial
                    break
        return layout


def _without(edit: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in edit.items() if name != key}
