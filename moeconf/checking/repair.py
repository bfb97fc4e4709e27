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

    checked: Checked
    """The check of the text `after`."""
    applied: list[Applied]
    withheld: dict[Diagnostic, Reasons]
    """The errors of `checked` that have a fix, and why it was not applied."""
    before: str = ""
    after: str = ""
    """The file's text, with its own line ends. Both are empty if no fix was applied."""


def repair(checked: Checked) -> Repair:
    """It ends, since each fix leaves fewer errors."""
    applied: list[Applied] = []
    before = after = ""
    while True:
        withheld: dict[Diagnostic, Reasons] = {}
        for found in checked.report.errors:
            if not found.fix:
                continue
            outcome = _try(checked, found)
            if isinstance(outcome, _Step):
                applied.append(Applied(found, checked.fixes.changes_for(found)))
                before, after = before or outcome.patch.before, outcome.patch.after
                checked = outcome.checked
                break
            withheld[found] = outcome
        else:
            return Repair(checked, applied, withheld, before, after)


def with_patch(checked: Checked, patch: Patch) -> Checked:
    """The check of the patched text, with the same options and the other files as they were."""
    assert checked.opened
    return checked.opened._replace(file=with_text(checked.opened.file, patch.after)).check()


class _Step(NamedTuple):
    patch: Patch
    checked: Checked


def _try(checked: Checked, found: Diagnostic) -> _Step | list[Hazard | Obstacle]:
    patch = checked.fixes.patch_for([found])
    if isinstance(patch, NoEdits):
        return [patch.obstacle]
    if hazards := hazards_of_fix(checked, found, patch):
        return [*hazards]
    after = with_patch(checked, patch)
    if not _errors(after) < _errors(checked):
        return [Obstacle.NOT_VERIFIED]
    return _Step(patch, after)


def _errors(checked: Checked) -> Counter[str]:
    return Counter(found.code for found in checked.report.errors)
