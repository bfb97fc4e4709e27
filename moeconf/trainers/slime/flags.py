"""Read the flags that slime adds to Megatron's."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from moeconf.config.plain import shorten, show
from moeconf.flags.table import BadValue, Flag, convert
from moeconf.gaps import Gap, Missing
from moeconf.readers.megatron.words import Use, as_text
from moeconf.readers.reading import Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS, Place
from moeconf.syntax.commands import Cause, Causes, Word, inputs_among
from moeconf.trainers.common.settings import first_few
from moeconf.trainers.slime.rules import BAD_VALUE, UNKNOWN_CHOICE
from moeconf.trainers.slime.table import READ, declared

_FREEZING = ("freeze_indexer", "freeze_params_name_list", "only_train_params_name_list")
_ONLY_WHETHER_GIVEN = (
    "custom_generate_function_path",
    "custom_tis_function_path",
    "load_debug_rollout_data",
    "opd_teacher_load",
    "rollout_external_engine_addrs",
    "save_hf",
    "sglang_config",
    "update_weight_disk_dir",
)
_WITHOUT_A_GAP = (
    *_FREEZING,
    *("actor_num_nodes", "actor_num_gpus_per_node"),  # an unknown GPU count has a gap of its own
    "hf_checkpoint",  # it is only compared with
    # These bear only on memory, which asks for them when it is judged.
    *("entropy_coef", "log_probs_chunk_size", "log_probs_max_tokens_per_gpu", "loss_type"),
    *("rollout_function_path", "rollout_top_p", "sglang_kv_cache_dtype"),
    *("sglang_mem_fraction_static", "update_weight_buffer_size", "update_weights_interval"),
    "lora_dropout",
)
_LARGEST = 2**63
_LEAST = {"lora_rank": -_LARGEST, "log_probs_chunk_size": -_LARGEST, "rollout_num_gpus": 0}
_LEAST_LIKENESS = 0.88
_SUFFIXES = {"k": 10**3, "M": 10**6, "Ki": 2**10, "Mi": 2**20}


def flag_for(key: Any) -> str | None:
    """slime's flag behind a key of `--set` or of a YAML file, with dashes or with underscores."""
    name = str(key).lstrip("-").replace("-", "_")
    if (flag := f"--{name.replace('_', '-')}") in declared():
        return flag
    return next((flag for flag, setting in READ.items() if setting == name), None)


class OwnFlags:
    """Their values, or defaults. One that cannot be read is missing from `values`."""

    def __init__(self, uses: Iterable[Use], reading: Reading) -> None:
        self.values: dict[str, Any] = {
            name: declared()[flag].default for flag, name in READ.items()
        }
        self.places: dict[str, Place] = {}
        self.partly_known: dict[str, str] = {}
        """The values that could not be read, as they were written."""
        self.overridden: dict[str, str] = {}
        """The caller's key for each setting that it gives."""
        self._unknown: dict[str, Causes] = {}
        self._reading = reading
        for use in uses:
            if use.name in READ:
                self._take(use, Place(use.location, str(use)))
            elif not use.name and use.unknown:
                self._forget_what_it_may_set(use.unknown)

    def override(self, overrides: Mapping[Any, Any]) -> dict[Any, Any]:
        """Apply those that stand for slime's flags. Returns those that Megatron has to take."""
        rest = {}
        for key, value in overrides.items():
            flag = flag_for(key)
            if flag in READ:
                self.set(key, value, Place(None, f"overridden: {as_override(key, value)}"))
                self.overridden[READ[flag]] = key
            if flag is None or key in FIELDS:
                rest[key] = value
        return rest

    def set(self, key: Any, value: Any, place: Place) -> None:
        """Take a value that comes typed, and not as words."""
        flag = flag_for(key)
        if flag not in READ:
            return
        name, declaration = READ[flag], declared()[flag]
        if value is not None and declaration.kind is not None:
            entries = value if declaration.nargs and isinstance(value, list) else [value]
            self._take(Use(flag, list(map(as_text, entries)), place.location), place)
            return
        self._start(name, place)
        if value is None:
            self.values[name] = declaration.default
        elif not isinstance(value, bool):
            message = f"{flag} is a switch, so it takes true or false, not {show(value)}"
            self._reading.report(BAD_VALUE, message, place.location, [name])
        elif key == name:
            self.values[name] = value
        else:  # the flag may be one that turns the setting off
            self.values[name] = declaration.const if value else not declaration.const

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

    def _start(self, name: str, place: Place) -> None:
        """Forget what was said of a setting before."""
        self.places[name] = place
        self.values.pop(name, None)
        self.partly_known.pop(name, None)
        self._unknown.pop(name, None)

    def _take(self, use: Use, place: Place) -> None:
        name, flag = READ[use.name], declared()[use.name]
        self._start(name, place)
        if flag.kind is None:
            self.values[name] = flag.const
        elif use.unknown and name not in _ONLY_WHETHER_GIVEN:
            self._unknown[name] = use.unknown.unknown
            self.partly_known[name] = use.unknown.text
        elif flag.nargs:
            self.values[name] = use.words
        elif flag.kind == "text":
            value = self.values[name] = use.words[0] if use.words else flag.default
            if value is not None and flag.choices and value not in flag.choices:
                self._report_choice(use, value, flag.choices)
        else:
            try:
                self.values[name] = _number(name, flag.kind, (use.words or [])[:1])
            except BadValue as error:
                self._reading.report(BAD_VALUE, f"{use.name} {error}", use.location, [name])

    def _report_choice(self, use: Use, value: str, choices: list[str]) -> None:
        """Forks and other releases have further choices, so only a plain slip is an error."""
        message = f"{use.name} takes {first_few(choices, 8)}, not {show(value)}"
        slips = get_close_matches(shorten(value).lower(), choices, n=1, cutoff=_LEAST_LIKENESS)
        if slips and not use.name.startswith("--sglang-"):
            hint = f"Did you mean {slips[0]}?"
            self._reading.report(BAD_VALUE, message, use.location, [READ[use.name]], hint)
        else:
            self._reading.report(UNKNOWN_CHOICE, message, use.location, [READ[use.name]])

    def gaps(self) -> list[Gap]:
        """One for each flag whose value is unknown, and is needed for a rule."""
        return [
            Gap(Missing.VALUE, flag_for(name) or name, inputs_among(self._unknown[name]))
            for name in self.partly_known
            if name not in _WITHOUT_A_GAP
        ]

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


def _number(name: str, kind: str, words: list[str]) -> float:
    factor = 1
    for suffix in _SUFFIXES:
        if kind == "other" and words and words[0].endswith(suffix):  # SGLang takes 32k and 32Ki
            words, factor = [words[0].removesuffix(suffix)], _SUFFIXES[suffix]
    is_whole = kind != "float" and factor == 1
    number: float = convert(Flag(dest=name, kind="int" if is_whole else "float"), words)
    if not abs(number) < _LARGEST:
        raise BadValue(f"is out of range: {show(words[0])}")
    if name == "sglang_mem_fraction_static" and not 0 < number <= 1:
        raise BadValue(f"is a share of the card, from 0 to 1, not {number:g}")
    if kind == "float":
        return number
    count, least = int(number * factor), _LEAST.get(name, 1)
    if count < least:
        raise BadValue(f"must be at least {least}, not {count}")
    return count
