"""`validate --fix` and `--diff`: which files may be edited, and what is said of the edits."""

import os
import sys
from typing import Any, TextIO

from moeconf.checking import Checked
from moeconf.checking.hazards import Hazard
from moeconf.checking.repair import Repair, repair
from moeconf.cli import output
from moeconf.cli.folders import Input
from moeconf.cli.passing_over import Repository
from moeconf.diagnostics import Diagnostic
from moeconf.fixes import Obstacle
from moeconf.fixes.saving import NotSaved, save, unified_diff
from moeconf.readers.spelling import spelt


def edit(each: Input, checks: list[Checked], repository: Repository, *, write: bool) -> Repair:
    """If the file may not or cannot be written, no fix counts as applied."""
    repaired = repair(*checks)
    if not repaired.applied:
        return repaired
    if not each.is_named and os.path.islink(each.path):
        return _withheld(checks, Obstacle.LINK_NOT_NAMED)
    if not each.is_named and repository.is_a_part(each.path):
        return _withheld(checks, Obstacle.NOT_NAMED)
    if write:
        try:
            save(repaired.checked.path, repaired.before, repaired.after)
        except NotSaved as error:
            print(output.printable(f"moeconf: {error}"), file=sys.stderr)
            return _withheld(checks, Obstacle.NOT_SAVED)
    return repaired


def _withheld(checks: list[Checked], obstacle: Obstacle) -> Repair:
    errors = (found for checked in checks for found in checked.report.errors if found.fix)
    return Repair(checks, [], {found: [obstacle] for found in errors})


def why_not_applied(repaired: Repair) -> dict[Diagnostic, str]:
    return {found: "; ".join(map(_clause, why)) for found, why in repaired.withheld.items()}


def _clause(reason: Hazard | Obstacle) -> str:
    return reason.value if isinstance(reason, Obstacle) else str(reason)


def print_applied(repaired: Repair, verb: str, stream: TextIO) -> None:
    for found, changes in repaired.applied:
        label = output.paint(f"{verb} {found.code}", "ok", stream)
        place = output.place_of(found, repaired.checked, stream)
        print(f"{place}: {label}: {output.printable(found.message)}", file=stream)
        for change in changes:
            print(f"  {output.printable(spelt(change))}", file=stream)
        print(file=stream)


def diff_of(repaired: Repair) -> str:
    return unified_diff(repaired.checked.path, repaired.before, repaired.after)


def print_diff(diff: str) -> None:
    """A pipe gets the exact text, for `patch`. A terminal gets none that it would act on."""
    if sys.stdout.isatty():
        lines = (line.removesuffix("\r").expandtabs() for line in diff.split("\n"))
        diff = "\n".join(map(output.printable, lines))
    sys.stdout.write(diff)


def as_json(repaired: Repair) -> dict[str, Any]:
    return {
        "fixed": [
            {"code": found.code, "message": found.message, "fix": found.fix, "job": found.job}
            for found, _ in repaired.applied
        ],
        "not_fixed": [
            {"code": found.code, "fix": found.fix, "reasons": list(map(_reason_as_json, why))}
            for found, why in repaired.withheld.items()
        ],
    }


def _reason_as_json(reason: Hazard | Obstacle) -> dict[str, str]:
    kind = reason if isinstance(reason, Obstacle) else reason.risk
    return {"kind": kind.name.lower(), "message": _clause(reason)}
