"""Find edits that clear findings, by checking the edited config again."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable

from moeconf.config.subject import Unknown
from moeconf.diagnostics import Diagnostic, Edit, Report
from moeconf.engine.evaluation import evaluate
from moeconf.engine.job import Finding, Job, Target
from moeconf.releases import Release

_MOST_CANDIDATES = 24
_MOST_RECHECKS = 200
_ENTRIES_PER_RECHECK = 400
"""A config with this many layers and list entries takes about twice as long as a small one."""
_CHARACTERS_PER_ENTRY = 200

_Tally = Counter[tuple[str, frozenset[str]]]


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
    search = _Search(findings, lambda edit: evaluate(job.edited(edit), release, target)[0], size)
    reported = dict(enumerate(finding.diagnostic for finding in findings))
    # Errors go first, so that warnings cannot use up the search.
    for index in sorted(reported, key=lambda i: reported[i].severity != "error"):
        if index not in reported or not needs_fix(reported[index]):
            continue
        if (outcome := search.fix(findings[index])) is None:
            continue
        edit, after = outcome
        cause, remaining = reported[index], {found.code for found in after}
        reported[index] = dataclasses.replace(cause, fix=dict(edit))
        for later in [i for i in reported if i > index and reported[i].code not in remaining]:
            if _has_same_cause(reported[later], cause, edit):
                reported[index] = _folded(reported[index], reported.pop(later))
            elif _only_echoes(reported[later], cause):
                del reported[later]
    return Report(list(reported.values()), None, values, unchecked)


class _Search:
    def __init__(
        self, findings: list[Finding], recheck: Callable[[Edit], list[Finding]], size: int
    ):
        self.recheck = recheck
        self.before = _tally(finding.diagnostic for finding in findings)
        size += len(findings)
        self.rechecks_left = max(2, _MOST_RECHECKS // (1 + size // _ENTRIES_PER_RECHECK))

    def fix(self, finding: Finding) -> tuple[Edit, list[Diagnostic]] | None:
        """The first edit that clears the finding and adds none, or else adds only warnings."""
        others = self.before - _tally([finding.diagnostic])
        second_best = None
        for edit in self._candidates(finding):
            after = [found.diagnostic for found in self.recheck(edit)]
            if _tally(after) <= others:
                return edit, after
            code = finding.diagnostic.code
            if _tally(d for d in after if d.severity == "error" or d.code == code) <= others:
                second_best = second_best or (edit, after)
        return second_best

    def _candidates(self, finding: Finding) -> Iterable[Edit]:
        try:
            for edit in itertools.islice(finding.candidates, _MOST_CANDIDATES):
                if not self.rechecks_left:
                    return
                self.rechecks_left -= 1
                yield edit
        except Unknown:  # a lazy candidate needed a value that is not to be had
            return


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
