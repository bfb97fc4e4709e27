"""Read the flags that slime adds to Megatron's, and report those that it would pass over."""

import functools
from collections.abc import Iterable
from typing import Any

from moeconf.config.plain import show
from moeconf.config.versions import Minor
from moeconf.flags.history import declarations_of
from moeconf.flags.table import BadValue, Flag, FlagTable, convert
from moeconf.gaps import Gap, Missing
from moeconf.readers.megatron.unknown import flag_misspelt
from moeconf.readers.megatron.words import Use
from moeconf.readers.reading import Reading
from moeconf.readers.values import FIELDS, Place
from moeconf.releases import release
from moeconf.rules.command_line.parser import MISSPELT_FLAG
from moeconf.syntax.commands import Cause, Causes, Word, inputs_among
from moeconf.syntax.limits import MOST_FINDINGS
from moeconf.trainers.slime.rules import BAD_VALUE, NO_EFFECT
from moeconf.trainers.slime.table import READ, declared

_FREEZING = ("freeze_indexer", "freeze_params_name_list", "only_train_params_name_list")
_OWN_STARTS = ("--sglang-", "--router-", "--vllm-", "--custom-", "--wandb-", "--eval-")
"""Forks and other versions of SGLang have further flags that start so."""


@functools.lru_cache(maxsize=1024)
def _meant(name: str, minor: Minor) -> str | None:
    """slime passes over flags that it lacks, and forks add many: only a plain slip counts."""
    if name in declared() or name.startswith(_OWN_STARTS):
        return None
    table = release(minor).flags
    if declarations_of(name):
        return None
    return flag_misspelt(name, [*table.flags, *READ], table)


def is_passed_over(name: str, minor: Minor) -> bool:
    """False for a near miss of one of Megatron's flags, which the reader of those reports."""
    meant = _meant(name, minor)
    return meant is None or meant in READ


def report_unknown_flags(uses: list[Use], table: FlagTable, reading: Reading) -> None:
    """Near misses of slime's own flags, and Megatron's settings for which it has no flag."""
    for use in uses:
        if len(reading.findings) >= MOST_FINDINGS:
            return
        if not use.name or use.name in table.flags or use.name in declared():
            continue
        meant, field = _meant(use.name, table.minor), use.name[2:].replace("-", "_")
        if meant in READ:
            message, hint = f"{show(use.name)} is no flag of slime's", f"Did you mean {meant}?"
            reading.report(MISSPELT_FLAG, message, use.location, [use.name], hint)
        elif field in FIELDS and is_passed_over(use.name, table.minor):
            message = f"Megatron {table.minor} has no flag {use.name}, and slime passes over it"
            hint = "Remove it. If the job runs on another release, name that with --megatron."
            reading.report(NO_EFFECT, message, use.location, [field], hint)


class OwnFlags:
    """Their values, or defaults. One that cannot be read is missing from `values`."""

    def __init__(self, uses: Iterable[Use], reading: Reading) -> None:
        self.values: dict[str, Any] = {
            name: declared()[flag].default for flag, name in READ.items()
        }
        self.places: dict[str, Place] = {}
        self.partly_known: dict[str, str] = {}
        """The values that could not be read, as they were written."""
        self._unknown: dict[str, Causes] = {}
        for use in uses:
            if use.name in READ:
                self._take(READ[use.name], use, reading)
            elif not use.name and use.unknown:
                self._forget_what_it_may_set(use.unknown)

    def _forget_what_it_may_set(self, word: Word) -> None:
        """An unknown word may hold the flags that the script allows, or any not written so far."""
        if word.among is None:
            names = [name for name in READ.values() if name not in self.places]
        else:
            names = [READ[flag] for flag in word.among if flag in READ]
        for name in names:
            self.values.pop(name, None)
            self.partly_known.pop(name, None)
            self._unknown[name] = word.unknown

    def _take(self, name: str, use: Use, reading: Reading) -> None:
        flag = declared()[use.name]
        self.places[name] = Place(use.location, str(use))
        self.values.pop(name, None)
        self._unknown.pop(name, None)
        if flag.kind is None:
            self.values[name] = flag.const
        elif use.unknown:
            self._unknown[name] = use.unknown.unknown
            self.partly_known[name] = use.unknown.text
            if _needs_a_gap(name):
                reading.gaps.append(Gap(Missing.VALUE, use.name, inputs_among(use.unknown.unknown)))
        elif flag.nargs:
            self.values[name] = use.words
        elif flag.kind == "int":
            self._take_count(name, use, reading)
        else:
            self.values[name] = use.words[0] if use.words else None

    def _take_count(self, name: str, use: Use, reading: Reading) -> None:
        try:
            count = convert(Flag(dest=name, kind="int"), (use.words or [])[:1])
            if count < 1 and name != "lora_rank":
                raise BadValue(f"must be at least 1, not {count}")
            self.values[name] = count
        except BadValue as error:
            reading.report(BAD_VALUE, f"{use.name} {error}", use.location, [name])

    def get(self, *names: str) -> list[Any] | None:
        """The values, if all of them are known and set."""
        values = [self.values.get(name) for name in names]
        return values if all(values) else None

    def causes(self, start: str) -> list[Cause]:
        """What would settle the unknown flags whose names start so."""
        found: list[Cause] = []
        for name, causes in self._unknown.items():
            if name.startswith(start):
                found += causes
        return list(dict.fromkeys(found))

    @property
    def trained_weights(self) -> str:
        return "freeze" if self.places.keys() & _FREEZING else "full"


def _needs_a_gap(name: str) -> bool:
    """The checkpoint is only compared with, and of the frozen weights it matters only that there
    are some. An unknown count of GPUs gets a gap of its own."""
    return name != "hf_checkpoint" and name not in _FREEZING and not name.startswith("actor_")
