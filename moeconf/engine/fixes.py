"""Find edits that clear findings, by checking the edited config again."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from moeconf.config.plain import differs
from moeconf.config.subject import Unknown
from moeconf.diagnostics import Diagnostic, Edit, Report
from moeconf.engine.evaluation import evaluate
from moeconf.engine.job import Finding, Job, Target, Written
from moeconf.releases import Release

_MOST_CANDIDATES = 24
_MOST_RECHECKS = 200
_ENTRIES_PER_RECHECK = 400
"""A config with this many layers and list entries takes about twice as long as a small one."""
_CHARACTERS_PER_ENTRY = 200

_Tally = Counter[tuple[str, frozenset[str]]]


class _Flaws(NamedTuple):
    """What speaks against an edit that clears its finding, the worst first."""

    written: Written
    adds_warnings: bool
    leaves_sizes_wrong: bool


class _Outcome(NamedTuple):
    edit: Edit
    after: list[Diagnostic]
    left: _Tally
    flaws: _Flaws


def judge(
    job: Job,
    release: Release,
    target: Target,
    needs_fix: Callable[[Diagnostic], bool] = lambda found: True,
) -> Report:
    """Evaluate a job, give its findings edits that clear them, and report each mistake once."""
    findings, values, unchecked = evaluate(job, release, target)
    if not findings:
        return Report([], None, values, unchecked)
    entries = sum(len(v) for v in values.values() if isinstance(v, list | str))
    size = entries + values.get("num_layers", 0) + job.characters // _CHARACTERS_PER_ENTRY
    search = _Search(
        job, findings, lambda edit: evaluate(job.edited(edit), release, target)[0], size
    )
    reported = dict(enumerate(finding.diagnostic for finding in findings))
    # Errors go first, so that warnings cannot use up the search.
    for index in sorted(reported, key=lambda i: reported[i].severity != "error"):
        if index not in reported or not needs_fix(reported[index]):
            continue
        if (outcome := search.fix(findings[index])) is None:
            continue
        edit, cause = outcome.edit, reported[index]
        remaining = {found.code for found in outcome.after}
        if outcome.flaws.written is not Written.WRONGLY:
            reported[index] = dataclasses.replace(cause, fix=dict(edit))
        for later in [i for i in reported if i > index and reported[i].code not in remaining]:
            if _has_same_cause(reported[later], cause, edit):
                reported[index] = _folded(reported[index], reported.pop(later))
            elif _only_echoes(reported[later], cause):
                del reported[later]
    return Report(list(reported.values()), None, values, unchecked)


class _Search:
    """Finds edits that each work alone, and that work together with those found before."""

    def __init__(
        self, job: Job, findings: list[Finding], recheck: Callable[[Edit], list[Finding]], size: int
    ):
        self.job, self.recheck = job, recheck
        self.before = _tally(map(_as_published, findings))
        self.chosen: list[Edit] = []
        self.left = self.before
        """The findings that remain once all chosen edits are applied."""
        size += len(findings)
        self.rechecks_left = max(2, _MOST_RECHECKS // (1 + size // _ENTRIES_PER_RECHECK))

    def fix(self, finding: Finding) -> _Outcome | None:
        """The first edit that clears the finding and has no flaw, or else the least flawed."""
        found, best = finding.diagnostic, None
        own = _tally([found])
        # An earlier edit that clears this finding too cannot disagree with itself.
        shared = self.chosen if not own <= self.left else []
        for edit in self._candidates(itertools.chain(shared, finding.candidates)):
            # Switching a parallelism off clears more, but is no better than an edit that works.
            works = best and not (best.flaws.written or best.flaws.adds_warnings)
            if works and 1 in edit.values():
                continue
            outcome = self._try(edit, found)
            # Trying the text costs the most, so it is done only for an edit that may win.
            if outcome is None or (best and outcome.flaws >= best.flaws):
                continue
            outcome = self._as_written(outcome)
            if best is None or outcome.flaws < best.flaws:
                best = outcome
            if not any(best.flaws):
                break
        if best and best.flaws.written is not Written.WRONGLY:
            self.chosen, self.left = [*self.chosen, best.edit], best.left
        return best

    def _as_written(self, outcome: _Outcome) -> _Outcome:
        if self.job.written is None:
            return outcome
        written = self.job.written(outcome.edit)
        if written is not Written.WHOLLY:  # the search goes on, and must still come to an end
            self.rechecks_left -= 2
        return outcome._replace(flaws=outcome.flaws._replace(written=written))

    def _try(self, edit: Edit, found: Diagnostic) -> _Outcome | None:
        earlier = {name: value for chosen in self.chosen for name, value in chosen.items()}
        if any(differs(earlier[name], edit[name]) for name in earlier.keys() & edit.keys()):
            return None
        after = self._findings(edit)
        own = _tally([found])
        if not _binding(after, found) <= self.before - own:
            return None
        together = self._findings(earlier | dict(edit)) if earlier.keys() - edit.keys() else after
        if not _binding(together, found) <= self.left - own:
            return None
        sizes = {name for name in found.fields if name.endswith("_parallel_size")}
        unsettled = any(d.severity == "error" and sizes.intersection(d.fields) for d in together)
        adds_warnings = not _tally(after) <= self.before - own or self.job.overflows(edit)
        flaws = _Flaws(Written.WHOLLY, adds_warnings, leaves_sizes_wrong=unsettled)
        return _Outcome(edit, after, _tally(together), flaws)

    def _findings(self, edit: Edit) -> list[Diagnostic]:
        self.rechecks_left -= 1
        return [_as_published(finding) for finding in self.recheck(edit)]

    def _candidates(self, edits: Iterable[Edit]) -> Iterator[Edit]:
        try:
            for edit in itertools.islice(edits, _MOST_CANDIDATES):
                if self.rechecks_left <= 0:
                    return
                # A flag's default cannot be removed, since the user never wrote the flag.
                unwritten = self.job.defaulted if "flags" in self.job.views else ()
                yield {k: v for k, v in edit.items() if v is not None or k not in unwritten}
        except Unknown:  # a lazy candidate needed a value that is not to be had
            return


def _as_published(finding: Finding) -> Diagnostic:
    """A fix must not rest on the hope that a fork allows more."""
    if finding.is_softened:
        return dataclasses.replace(finding.diagnostic, severity="error")
    return finding.diagnostic


def _binding(diagnostics: list[Diagnostic], fixed: Diagnostic) -> _Tally:
    return _tally(d for d in diagnostics if d.severity == "error" or d.code == fixed.code)


def _has_same_cause(later: Diagnostic, cause: Diagnostic, edit: Edit) -> bool:
    """Whether two errors that `edit` clears stem from one wrong size.

    A size of 1 switches its parallelism off, and that clears unrelated mistakes too.
    """
    resized = {name for name, value in edit.items() if type(value) is int and value > 1}
    return (
        later.severity == cause.severity == "error"
        and cause.origin in ("megatron", later.origin)
        and len(edit) == 1
        and bool(resized.intersection(cause.fields, later.fields))
    )


def _only_echoes(later: Diagnostic, cause: Diagnostic) -> bool:
    """Whether a warning is about a setting that an error has covered already."""
    kinds = (cause.severity, later.severity, later.origin)
    return kinds == ("error", "warning", "launch") and set(later.fields) <= set(cause.fields)


def _folded(cause: Diagnostic, later: Diagnostic) -> Diagnostic:
    return dataclasses.replace(
        cause,
        message=f"{cause.message}; also, {later.message} ({later.code})",
        fields=tuple(dict.fromkeys(cause.fields + later.fields)),
    )


def _tally(diagnostics: Iterable[Diagnostic]) -> _Tally:
    return Counter((found.code, frozenset(found.fields)) for found in diagnostics)
