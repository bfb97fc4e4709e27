"""A known bug is a warning, with the evidence that docs/known-bugs.md is generated from."""

from collections.abc import Callable
from typing import NamedTuple, Unpack

from moeconf.config.subject import Subject
from moeconf.config.versions import MINORS
from moeconf.diagnostics import Edit
from moeconf.rules.declare import KNOWN_BUG, Check, Details, Problems, Rule, launch_warning
from moeconf.rules.launch.experts import trains

ENGINE_LAYERS = "core/extensions/transformer_engine.py"


class Evidence(NamedTuple):
    file: str
    """Below `megatron/`."""
    lines: dict[str, int]
    """Where the fault is in each release that has it, and where the first without it differs."""
    report: str | None = None
    """Its address on GitHub, from the owner on."""


EVIDENCE: dict[str, Evidence] = {}
"""By code. It fills as the rules are imported."""


def known_bug(
    code: str,
    way_out: str,
    evidence: Evidence,
    bad: Edit | str,
    mended_in: str | None = None,
    **details: Unpack[Details],
) -> Callable[[Check], Rule]:
    """`way_out` is a sentence in lower case. `mended_in` follows from `until`, unless the bug is
    not Megatron's own."""
    if until := details.get("until"):
        mended_in = f"Megatron {MINORS[MINORS.index(until) + 1]}"
    hint = f"No release mends this yet. For now, {way_out}"
    if mended_in:
        hint = f"{mended_in} mends this. Before that, {way_out}"
    details["tags"] = (KNOWN_BUG, *details.get("tags", ()))
    EVIDENCE[code] = evidence

    def declare(check: Check) -> Rule:
        def in_training(c: Subject) -> Problems:
            for problem in check(c):
                if trains(c):
                    yield problem

        rule = launch_warning(code, hint=hint, bad=bad, **details)(check)
        return rule._replace(check=in_training)

    return declare


def times(factor: float) -> str:
    """How a wrong size compares with the right one."""
    if factor > 1:
        return f"{round(factor, 2):g} times too large"
    return f"{round(1 / factor, 2):g} times too small"
