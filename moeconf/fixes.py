"""Find edits that clear findings, by checking the edited config again."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable

from moeconf.config.subject import Unknown
from moeconf.diagnostics import Diagnostic, Edit
from moeconf.pipeline import Finding

_MOST_CANDIDATES = 40
_MOST_FINDINGS = 20

Recheck = Callable[[Edit], list[Finding]]
_Tally = Counter[tuple[str, frozenset[str]]]


def with_fixes(findings: list[Finding], recheck: Recheck) -> list[Diagnostic]:
    """Give each finding the first of its candidates that clears it and adds no error."""
    before = _tally(finding.diagnostic for finding in findings)
    searched = [_fixed(finding, before, recheck) for finding in findings[:_MOST_FINDINGS]]
    return searched + [finding.diagnostic for finding in findings[_MOST_FINDINGS:]]


def _fixed(finding: Finding, before: _Tally, recheck: Recheck) -> Diagnostic:
    others = before - _tally([finding.diagnostic])
    try:
        for edit in itertools.islice(finding.candidates, _MOST_CANDIDATES):
            after = [found.diagnostic for found in recheck(edit)]
            relevant = (
                d for d in after if d.severity == "error" or d.code == finding.diagnostic.code
            )
            if _tally(relevant) <= others:
                return dataclasses.replace(finding.diagnostic, fix=dict(edit))
    except Unknown:  # a lazy candidate needed a value that is not to be had
        pass
    return finding.diagnostic


def _tally(diagnostics: Iterable[Diagnostic]) -> _Tally:
    return Counter((found.code, frozenset(found.fields)) for found in diagnostics)
