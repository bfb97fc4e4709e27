"""slime passes over the flags that it lacks. Say which those are, and what was meant."""

import functools

from moeconf.config.plain import shorten, show
from moeconf.config.versions import Minor
from moeconf.flags.history import declarations_of
from moeconf.flags.table import FlagTable
from moeconf.readers.megatron.unknown import flag_misspelt
from moeconf.readers.megatron.words import Use
from moeconf.readers.reading import Reading
from moeconf.readers.values import FIELDS
from moeconf.releases import release
from moeconf.rules.command_line.parser import MISSPELT_FLAG
from moeconf.syntax.limits import MOST_FINDINGS
from moeconf.trainers.common.settings import first_few
from moeconf.trainers.slime.rules import NO_EFFECT, UNKNOWN_FLAGS
from moeconf.trainers.slime.table import declared

_OWN_STARTS = ("--sglang-", "--router-", "--vllm-", "--custom-", "--wandb-", "--eval-")
"""Forks and other versions of SGLang have further flags that start so."""
_SIZE_THE_JOB = (
    *("--actor-num-", "--rollout-batch-size", "--n-samples-per-prompt", "--num-steps-per-rollout"),
    *("--rollout-max-", "--use-dynamic-batch-size", "--max-tokens-per-gpu"),
)
"""Without one of these, another job runs than the one that was meant."""


@functools.lru_cache(maxsize=1024)
def _meant(name: str, minor: Minor) -> str | None:
    """Forks add many flags, so only a plain slip counts."""
    if name in declared() or declarations_of(name):
        return None
    table = release(minor).flags
    of_megatron = () if name.startswith(_OWN_STARTS) else table.flags
    return flag_misspelt(name, [*of_megatron, *declared()], table)


def is_passed_over(name: str, minor: Minor) -> bool:
    """False for a near miss of one of Megatron's flags, which the reader of those reports."""
    meant = _meant(name, minor)
    return meant is None or meant in declared()


def report_unknown_flags(uses: list[Use], table: FlagTable, reading: Reading) -> None:
    others: dict[str, Use] = {}
    for use in uses:
        if len(reading.findings) >= MOST_FINDINGS or len(others) >= MOST_FINDINGS:
            break
        if not use.name or use.name in table.flags or use.name in declared():
            continue
        meant, field = _meant(use.name, table.minor), use.name[2:].replace("-", "_")
        if meant in declared():
            rule = MISSPELT_FLAG if meant.startswith(_SIZE_THE_JOB) else NO_EFFECT
            message = f"{show(use.name)} is no flag of slime's"
            reading.report(rule, message, use.location, [use.name], f"Did you mean {meant}?")
        elif meant is None and field in FIELDS:
            message = f"Megatron {table.minor} has no flag {use.name}, and slime passes over it"
            hint = "Remove it. If the job runs on another release, name that with --megatron."
            reading.report(NO_EFFECT, message, use.location, [field], hint)
        elif meant is None:
            others.setdefault(shorten(use.name), use)
    if others:
        names = list(others)
        message = f"slime passes over {first_few(names, 6)}, unless it is another release or a fork"
        reading.report(UNKNOWN_FLAGS, message, others[names[0]].location, names)
