"""Known bugs that a job would meet on another release than the one that was assumed for it."""

from collections.abc import Collection, Iterator

from moeconf.config.subject import Subject
from moeconf.diagnostics import Report
from moeconf.jobs import FileJob
from moeconf.releases import release
from moeconf.rules import CONFIG, rules_in
from moeconf.rules.declare import KNOWN_BUG, ONLY_THE_NORM


def notes_on_known_bugs(job: FileJob, report: Report, ignore: Collection[str]) -> Iterator[str]:
    """They are no warnings, since the job may well run on a release without the bug. Those of
    the norm meet most jobs with TP and do little harm, so they get no note."""
    if not job.basis.is_assumed or job.job.standing.evidence or not report.ok:
        return
    assumed = release(report.values.get("megatron_version")).minor
    scopes = {"transformer", *job.job.views}
    passed_over = {*ignore, *report.values.get("ignored_rules", ())}
    for rule in rules_in(CONFIG):
        if KNOWN_BUG not in rule.tags or ONLY_THE_NORM in rule.tags or assumed in rule.span:
            continue
        if rule.scope not in scopes or rule.code in passed_over:
            continue
        minor = rule.span.minors[-1]
        subject = Subject.to_derive(
            report.values, job.env, release=minor, mla=False, views=job.job.views
        )
        for problem in rule.problems(subject):
            passed_over.update(rule.covers)
            yield (
                f"on Megatron {rule.span}, this job would get {rule.code}: {problem.message}; "
                "--megatron names its release"
            )
