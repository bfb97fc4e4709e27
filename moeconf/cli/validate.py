"""Check files and folders, report every finding at its line, and fix what is safe to fix."""

import argparse
import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from moeconf.checking import Checked
from moeconf.cli import output
from moeconf.cli.files import add_check_options, check_file, environments, unchecked
from moeconf.cli.folders import Input, inputs, refuse_if_bare
from moeconf.cli.options import for_file
from moeconf.cli.options.table import VERDICT, add_options
from moeconf.cli.options.upwards import BadProject
from moeconf.cli.passing_over import Repository
from moeconf.cli.progress import Progress
from moeconf.cli.releases import change_lines, changes
from moeconf.diagnostics import Report
from moeconf.syntax.limits import Refusal

if TYPE_CHECKING:
    from moeconf.checking.repair import Repair


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="PATH", nargs="+", help="a file, a folder, or - for standard input"
    )
    add_check_options(parser)
    add_options(parser, "the verdict", VERDICT)
    editing = parser.add_mutually_exclusive_group()
    editing.add_argument("--fix", action="store_true", help="apply the safe fixes of errors")
    editing.add_argument("--diff", action="store_true", help="print them as a diff instead")
    parser.add_argument("--format", choices=("text", "json", "github"), default="text")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("-q", "--quiet", action="store_true", help="print only findings")
    amount.add_argument("-v", "--verbose", action="store_true", help="print every note too")
    parser.add_argument(
        "--skip-unrelated", action="store_true", help="pass over named files that are no job"
    )


class _Outcome(NamedTuple):
    checks: list[Checked]
    """One for each release. After `--fix`, they are of the new text."""
    passed: list[bool]
    repaired: "Repair | None" = None


def run(args: argparse.Namespace) -> int:
    found = inputs(args.files)
    repository = Repository(args, found)
    as_json: dict[str, list[Any]] = {"files": []}
    tally, progress = Counter[str](), Progress(is_wanted=not args.quiet)
    for number, each in enumerate(found, start=1):
        progress.show(output.printable(f"{number} of {len(found)}: {each.path}"))
        try:
            outcome = _examine(each, args, repository)
        finally:
            progress.clear()
        if outcome is None:
            tally["passed over"] += 1
            as_json.setdefault("skipped", []).append(each.path)
            if args.verbose and args.format != "json":
                print(f"{output.name_of(each.path)}: passed over", file=_stream(args))
            continue
        _count(outcome, tally)
        if args.format == "json":
            _add_json(outcome, args, as_json)
        else:
            _print(outcome, args)
    if args.format == "json":
        print(json.dumps(as_json, indent=2))
    elif not args.quiet:
        is_one_file = found == [Input(args.files[0])] and not tally["passed over"]
        for line in _summary(tally, args, is_one_file):
            print(line, file=_stream(args))
    return 1 if tally["failed"] else 0


def _examine(each: Input, args: argparse.Namespace, repository: Repository) -> _Outcome | None:
    """None for a file that is passed over."""
    try:
        own = for_file(args, each.path)
        refuse_if_bare(each.path)
    except BadProject:
        raise
    except Refusal as refusal:
        return _Outcome([unchecked(each.path, refusal)], [False])
    checks = [check_file(own, each.path, env=env) for env in environments(own)]
    # Whoever wrote options into a file wants it checked.
    if not own.has_comment and repository.passes_over(each, checks[0]):
        return None
    repaired = None
    if args.fix or args.diff:
        from moeconf.cli.fixing import edit

        repaired = edit(each, checks, repository, write=args.fix)
    if repaired and args.fix:
        checks = repaired.checks
    return _Outcome(checks, [_passes(checked.report, own) for checked in checks], repaired)


def _passes(report: Report, args: argparse.Namespace) -> bool:
    if (args.strict and report.warnings) or (args.require_complete and not report.complete):
        return False
    return report.ok


def _count(outcome: _Outcome, tally: Counter[str]) -> None:
    tally["checked"] += 1
    tally["failed"] += not all(outcome.passed)
    checks = outcome.checks
    if outcome.repaired:
        tally["fixed"] += len(outcome.repaired.applied)
        checks = outcome.repaired.checks
    tally["left"] += max(len(checked.report.errors) for checked in checks)


def _stream(args: argparse.Namespace) -> TextIO:
    """Under `--diff`, standard output holds nothing but the diff."""
    return sys.stderr if args.diff else sys.stdout


def _print(outcome: _Outcome, args: argparse.Namespace) -> None:
    stream, checks, not_applied = _stream(args), outcome.checks, {}
    if repaired := outcome.repaired:
        from moeconf.cli import fixing

        if not args.quiet:
            fixing.print_applied(repaired, "would fix" if args.diff else "fixed", stream)
        if args.diff:
            fixing.print_diff(fixing.diff_of(repaired))
        checks, not_applied = repaired.checks, fixing.why_not_applied(repaired)
    for remaining, checked, passed in zip(checks, outcome.checks, outcome.passed, strict=True):
        if args.format == "github":
            stream.writelines(f"{line}\n" for line in output.annotations(remaining))
        else:
            output.print_findings(remaining, stream, not_applied)
        fails_without_a_finding = not (passed or checked.report.diagnostics)
        if not args.quiet or fails_without_a_finding:
            output.print_verdict(checked, passed, stream, args.verbose)
    for pair in () if args.quiet else itertools.pairwise(outcome.checks):
        print("\n".join(map(output.printable, change_lines(changes(*pair)))), file=stream)


def _add_json(outcome: _Outcome, args: argparse.Namespace, as_json: dict[str, list[Any]]) -> None:
    entries = list(map(output.as_json, outcome.checks, outcome.passed))
    if outcome.repaired:
        from moeconf.cli import fixing

        entries[0] |= fixing.as_json(outcome.repaired)
        if args.diff:
            entries[0]["diff"] = fixing.diff_of(outcome.repaired)
    as_json["files"] += entries
    for pair in itertools.pairwise(outcome.checks):
        as_json.setdefault("changes", []).append(changes(*pair))


def _summary(tally: Counter[str], args: argparse.Namespace, is_one_file: bool) -> Iterator[str]:
    if args.fix or args.diff:
        fixed = "fixed" if args.fix else "would be fixed"
        yield f"{output.count(tally['fixed'], 'error')} {fixed}, {tally['left']} left"
    if not is_one_file:
        line = f"{output.count(tally['checked'], 'file')} checked, {tally['failed']} failed"
        if tally["passed over"]:
            line += f", {tally['passed over']} passed over as no Megatron config"
        yield line
