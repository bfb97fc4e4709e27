"""Apply the safe fixes of a file's errors to its text, one at a time, until none is left."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from moeconf.checking import Checked
from moeconf.checking.hazards import Hazard, hazards_of_fix
from moeconf.diagnostics import Diagnostic
from moeconf.fixes import NoEdits, Obstacle, Patch
from moeconf.jobs.opening import with_text
from moeconf.readers.changes import Change

Reasons = Sequence[Hazard | Obstacle]


class Applied(NamedTuple):
    found: Diagnostic
    changes: list[Change]


class Repair(NamedTuple):
    """Nothing has been written yet."""

    checks: list[Checked]
    """Those of the text `after`."""
    applied: list[Applied]
    withheld: dict[Diagnostic, Reasons]
    """The errors that are left though they have a fix, and why that was not applied."""
    before: str = ""
    after: str = ""
    """The file's text, with its own line ends. Both are empty if no fix was applied."""

    @property
    def checked(self) -> Checked:
        return self.checks[0]


def repair(*checks: Checked) -> Repair:
    """Several checks are of one file on several releases, and a fix must suit them all.

    It ends, since each fix leaves fewer errors.
    """
    current, applied = list(checks), list[Applied]()
    before = after = ""
    while True:
        withheld: dict[Diagnostic, Reasons] = {}
        fixable = [(each, found) for each in current for found in each.report.errors if found.fix]
        for checked, found in fixable:
            outcome = _try(checked, found, current)
            if isinstance(outcome, _Step):
                applied.append(Applied(found, checked.fixes.changes_for(found)))
                before, after = before or outcome.patch.before, outcome.patch.after
                current = outcome.checks
                break
            withheld[found] = outcome
        else:
            return Repair(current, applied, withheld, before, after)


def with_patch(checked: Checked, patch: Patch) -> Checked:
    """The check of the patched text, with the same options and the other files as they were."""
    if checked.opened is None:
        return checked
    return checked.opened._replace(file=with_text(checked.opened.file, patch.after)).check()


def reasons_against(checked: Checked, found: Diagnostic, checks: Sequence[Checked]) -> Reasons:
    """Why `repair` would leave this error of one of the `checks`. Empty if it would fix it."""
    outcome = _try(checked, found, list(checks))
    return () if isinstance(outcome, _Step) else outcome


class _Step(NamedTuple):
    patch: Patch
    checks: list[Checked]


def _try(
    checked: Checked, found: Diagnostic, checks: list[Checked]
) -> _Step | list[Hazard | Obstacle]:
    patch = checked.fixes.patch_for([found])
    if isinstance(patch, NoEdits):
        return [patch.obstacle]
    if hazards := hazards_of_fix(checked, found, patch):
        return [*hazards]
    patched = [with_patch(each, patch) for each in checks]
    if not _errors(patched) < _errors(checks):
        return [Obstacle.NO_BETTER]
    return _Step(patch, patched)


def _errors(checks: list[Checked]) -> Counter[tuple[int, str]]:
    reports = enumerate(checked.report for checked in checks)
    return Counter((index, found.code) for index, report in reports for found in report.errors)
