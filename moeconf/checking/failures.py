"""Add to a log's report how its job ended, and which finding explains that."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from moeconf.checking.messages import codes_for, is_about_loading, is_in_a_load
from moeconf.checking.out_of_memory import beside_the_estimate
from moeconf.checking.reports import with_ends
from moeconf.config.plain import shorten
from moeconf.diagnostics import Diagnostic, Edit, Location, Report
from moeconf.jobs import FileJob
from moeconf.jobs.logs import Log
from moeconf.rules import all_rules, logs
from moeconf.rules.launch.memory import MEMORY
from moeconf.syntax.logs.failures import Failure, Kind, is_out_of_memory
from moeconf.syntax.source import LogText

_LONGEST_QUOTE = 300
_FEWEST_FIELDS = 2
"""A message that names this many of a finding's fields is likely to be about the same fault."""
_WITHOUT_AN_EXCEPTION = {
    Kind.CRASH: (
        "a process crashed",
        "Nothing that moeconf knows explains this. Python did not raise, so suspect a compiled "
        "library, the driver or the node.",
    ),
    Kind.STOPPED: (
        "the job was stopped from outside",
        "No setting of the job explains this. Resume it from its last checkpoint.",
    ),
    Kind.STALL: (
        "ranks timed out waiting for another",
        "Nothing in this log explains why. The rank that hung or died may have a log of its own.",
    ),
    Kind.ECHO: (
        "the job failed, but the log holds only the echo of that",
        "Nothing in this log explains why. Check the log of the rank that failed first.",
    ),
}


def with_failure(
    log: LogText,
    report: Report,
    jobs: Sequence[FileJob],
    reports: Sequence[Report],
    reread: Callable[[Edit], list[FileJob]],
) -> tuple[Report, list[Diagnostic]]:
    """The report with the failure first and its explanation next, and the findings that it adds."""
    assert isinstance(log, Log)
    findings, added = list(report.diagnostics), []
    if failure := _cause_among(log.ending.failures):
        if not jobs:  # that the log holds none is said by the hint
            findings = [
                found for found in findings if found.location or found.code != logs.NO_JOB.code
            ]
        at = _location(failure, log)
        if failure.kind is Kind.EXCEPTION and is_out_of_memory(failure.text):
            added = [beside_the_estimate(failure, at, jobs, reports, reread)]
            findings.sort(key=lambda found: found.code not in MEMORY)
        elif failure.kind is Kind.EXCEPTION:
            added, cause = _of_exception(failure, at, findings, has_job=bool(jobs))
            findings.sort(key=lambda found: found is not cause)
        else:
            added = [_of_another_end(failure, at)]
    if earlier := _cause_among(log.ending.earlier_run):
        message = f"an earlier run in this log failed: {_quoted(earlier)}"
        added.append(logs.EARLIER_RUN_FAILED.diagnostic(message, location=_location(earlier, log)))
    added = with_ends(added, {log.path: log})
    errors = [found for found in added if found.severity == "error"]
    diagnostics = [*errors, *findings, *added[len(errors) :]]
    config = None if errors else report.config
    return dataclasses.replace(report, diagnostics=diagnostics, config=config), added


def _cause_among(failures: list[Failure]) -> Failure | None:
    """The first of the kind that tells most. An exception that was caught counts only if known."""

    def weight(failure: Failure) -> tuple[Kind, bool]:
        is_known = is_out_of_memory(failure.text) or codes_for(failure)
        is_mere_remark = not failure.frames and any(other.frames for other in failures)
        return failure.kind, (failure.was_handled or is_mere_remark) and not is_known

    return min(failures, key=weight, default=None)


def _location(failure: Failure, log: Log) -> Location:
    return Location(log.path, failure.line.number, failure.line.column)


def _quoted(failure: Failure) -> str:
    """A bare `assert` says nothing, so its statement stands in."""
    text = shorten(failure.text, _LONGEST_QUOTE)
    if not failure.frames:
        return text
    path, function, statement = failure.frames[-1]
    if statement and re.match(r"AssertionError(?::\s*(?:when |$)|$)", text):
        text = f"AssertionError: {statement}"
    return f"{text} (in {function}, {path.rpartition('/')[2]})"


def _of_exception(
    failure: Failure, at: Location, findings: list[Diagnostic], has_job: bool
) -> tuple[list[Diagnostic], Diagnostic | None]:
    """What to add, and the finding about the job that explains the failure."""
    codes, message = codes_for(failure), f"the job failed with {_quoted(failure)}"

    def failed(hint: str | None) -> Diagnostic:
        return logs.JOB_FAILED.diagnostic(message, (), hint, at)

    if cause := next((found for found in findings if found.code in codes), None):
        return [failed(f"{cause.code} explains it.")], cause
    if is_in_a_load(failure):
        of_the_load = (f for f in findings if f.severity == "error" and is_about_loading(f.code))
        if cause := next(of_the_load, None):
            return [
                failed(f"{cause.code} probably explains it: the checkpoint did not load.")
            ], cause
    if codes:
        rule = all_rules()[codes[0]]
        hint = f"This is the message of {' or '.join(codes)}."
        if not has_job:
            hint += " The log lacks the job's settings: check the launch script, to get a fix."
        named = rule.diagnostic(" ".join(rule.reason.split()), location=at)
        return [failed(hint), dataclasses.replace(named, severity="error")], None
    errors = [found for found in findings if found.severity == "error"] if has_job else []
    if cause := next((found for found in errors if _is_about(failure, found)), None):
        return [failed(f"{cause.code} probably explains it: it is about the same settings.")], cause
    if errors:
        listed = ", ".join(dict.fromkeys(found.code for found in errors))
        return [
            failed(f"moeconf does not know this message. {listed} would stop the job too.")
        ], None
    return [failed(None)], None


def _is_about(failure: Failure, found: Diagnostic) -> bool:
    statement = failure.frames[-1].statement if failure.frames else ""
    words = set(re.findall(r"\w+", f"{failure.text} {statement}".replace("-", "_")))
    named = words.intersection(found.fields)
    return len(named) >= _FEWEST_FIELDS or any("_" in name for name in named)


def _of_another_end(failure: Failure, at: Location) -> Diagnostic:
    quoted = shorten(failure.text, _LONGEST_QUOTE)
    if failure.kind is Kind.HOST_MEMORY:
        message = f"a node ran out of host memory: {quoted}"
        return logs.KILLED_BY_THE_HOST.diagnostic(message, location=at)
    if failure.kind is Kind.KILLED:
        message = f"a process was killed by SIGKILL, most often for lack of host memory: {quoted}"
        return logs.KILLED_BY_THE_HOST.diagnostic(message, location=at)
    what, hint = _WITHOUT_AN_EXCEPTION[failure.kind]
    return logs.JOB_FAILED.diagnostic(f"{what}: {quoted}", (), hint, at)
