"""A rule about resuming reads a `Resume`. Its example is two launches: one saves, and one loads."""

from collections.abc import Callable
from typing import Unpack

from moeconf.config.subject import Subject
from moeconf.diagnostics import Severity
from moeconf.rules.declare import Details, Problems, Rule
from moeconf.rules.resuming.view import Resume
from moeconf.saved import VIEW

Run = Callable[[Resume], Problems]


def resume_rule(
    code: str,
    hint: str,
    saved: str = "",
    loaded: str = "",
    severity: Severity = "error",
    **details: Unpack[Details],
) -> Callable[[Run], Rule]:
    """`saved` and `loaded` are the flags in which the example's launches differ from a plain job.

    A rule that needs a real checkpoint to fail gives neither.
    """
    launches = (
        f"pretrain_gpt.py $JOB --save ckpt {saved}",
        f"pretrain_gpt.py $JOB --load ckpt {loaded}",
    )
    example = "\n".join(launch.strip() for launch in launches) if saved or loaded else ""

    def declare(run: Run) -> Rule:
        def check(c: Subject) -> Problems:
            return run(Resume(c))

        reason = run.__doc__ or ""
        rule = Rule(code, run.__name__, "launch", severity, reason, hint, check, example, **details)
        return rule._replace(scope=VIEW)

    return declare
