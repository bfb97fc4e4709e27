"""The flags that slime adds to Megatron's."""

import functools
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from moeconf.config.plain import show
from moeconf.config.versions import Minor
from moeconf.flags.table import BadValue, Flag, FlagTable, convert, releases_with
from moeconf.gaps import Gap, Missing
from moeconf.readers.megatron.words import Use
from moeconf.readers.reading import Reading
from moeconf.readers.values import FIELDS, Place
from moeconf.releases import release
from moeconf.rules.command_line.parser import MISSPELT_FLAG
from moeconf.syntax.commands import inputs_among
from moeconf.syntax.limits import MOST_FINDINGS
from moeconf.trainers.slime.rules import BAD_VALUE, NO_EFFECT

_COUNTS = {
    "actor_num_nodes": 1,
    "actor_num_gpus_per_node": 8,
    "rollout_batch_size": None,
    "n_samples_per_prompt": 1,
    "num_steps_per_rollout": None,
    "max_tokens_per_gpu": None,
    "rollout_max_context_len": None,
    "rollout_max_prompt_len": None,
    "rollout_max_response_len": None,
    "lora_rank": None,  # of forks, in which 0 means no adapters
}
_PATHS = ("hf_checkpoint", "megatron_config_path", "custom_config_path")
_FREEZING = ("freeze_indexer", "freeze_params_name_list", "only_train_params_name_list")
_SWITCHES = (
    "use_dynamic_batch_size",
    "balance_by_flops",
    "enable_mtp_training",
    "allgather_cp",
    *_FREEZING,
)
"""Of these, it matters only whether they are given."""
_DEFAULTS = _COUNTS | dict.fromkeys(_PATHS) | dict.fromkeys(_SWITCHES, False)
READ = {f"--{name.replace('_', '-')}": name for name in _DEFAULTS}
"""Those that bear on a check."""

LOOKALIKES = frozenset(
    """
    --use-gated-attention --post-self-attn-layernorm --post-mlp-layernorm --use-routing-replay
    --offload-optimizer-states --ref-micro-batch-size --partial-rollout --wandb-run-id
    """.split()  # noqa: SIM905
)
"""Flags of slime, its forks or its patched Megatron that are nearly a flag or a field."""

_OWN_STARTS = ("--sglang-", "--router-", "--vllm-", "--custom-", "--wandb-", "--eval-")


@functools.lru_cache(maxsize=1024)
def _meant(name: str, minor: Minor) -> str | None:
    """slime passes over flags that it lacks, and forks add many: only a very close one counts."""
    if name in READ or name in LOOKALIKES or name.startswith(_OWN_STARTS):
        return None
    table, dashed = release(minor).flags, "--" + name[:100].lower().strip("-").replace("_", "-")
    if (field := dashed[2:].replace("-", "_")) in FIELDS and (dest := table.dest_of(field)):
        return table.names_of(dest)[0]
    known = [flag for flag in (*table.flags, *READ) if abs(len(flag) - len(dashed)) <= 2]
    return next(iter(get_close_matches(dashed, known, 1, 0.92)), None)


def is_passed_over(name: str, minor: Minor) -> bool:
    """False for a near miss of one of Megatron's flags, which the reader of those reports."""
    return (meant := _meant(name, minor)) is None or meant in READ or bool(releases_with(name))


def report_strangers(uses: list[Use], table: FlagTable, reading: Reading) -> None:
    """Near misses of slime's own flags, and Megatron's settings for which it has no flag."""
    strangers = (use for use in uses if use.name and use.name not in table.flags)
    for use in strangers:
        if len(reading.findings) >= MOST_FINDINGS:
            return
        meant, field = _meant(use.name, table.minor), use.name[2:].replace("-", "_")
        if meant in READ:
            message, hint = f"{show(use.name)} is no flag of slime's", f"Did you mean {meant}?"
            reading.report(MISSPELT_FLAG, message, use.location, [use.name], hint)
        elif field in FIELDS and use.name not in READ and is_passed_over(use.name, table.minor):
            message = f"Megatron {table.minor} has no flag {use.name}, and slime passes over it"
            hint = "Remove it. If the job runs on another release, name that with --megatron."
            reading.report(NO_EFFECT, message, use.location, [field], hint)


class OwnFlags:
    """Their values, or defaults. One that cannot be read is missing from `values`."""

    def __init__(self, uses: Iterable[Use], reading: Reading) -> None:
        self.values: dict[str, Any] = dict(_DEFAULTS)
        self.places: dict[str, Place] = {}
        self._unknown: dict[str, tuple[str, ...]] = {}
        for use in uses:
            if use.name in READ:
                self._take(READ[use.name], use, reading)
            elif not use.name and (word := use.unknown):  # it may stand for any that is not written
                among = READ if word.among is None else word.among
                for name in {READ[flag] for flag in among if flag in READ}:
                    if word.among or name not in self.places:
                        self.values.pop(name, None)
                        self._unknown[name] = word.unknown

    def _take(self, name: str, use: Use, reading: Reading) -> None:
        self.places[name] = Place(use.location, str(use))
        self.values.pop(name, None)
        self._unknown.pop(name, None)
        if name in _SWITCHES:
            self.values[name] = True
        elif use.unknown:
            self._unknown[name] = use.unknown.unknown
            if name != "hf_checkpoint" and not name.startswith("actor_"):
                reading.gaps.append(Gap(Missing.VALUE, use.name, inputs_among(use.unknown.unknown)))
        elif name in _PATHS:
            self.values[name] = use.words[0] if use.words else None
        else:
            self._take_count(name, use, reading)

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

    def causes(self, start: str) -> list[str]:
        """What would settle the unknown flags whose names start so."""
        unknown = (causes for name, causes in self._unknown.items() if name.startswith(start))
        return list(dict.fromkeys(cause for causes in unknown for cause in causes))

    @property
    def trained_weights(self) -> str:
        return "freeze" if self.places.keys() & _FREEZING else "full"
