"""Megatron's options, and how its parser reads their values.

scripts/generate_flag_table.py writes the table from the real parser.
"""

import json
import os
import re
from typing import Any, NamedTuple

from moeconf.config.patterns import PatternError, parse_pattern
from moeconf.config.plain import show
from moeconf.config.suggestions import suggest


class Flag(NamedTuple):
    dest: str
    """The attribute of the parsed arguments that it sets."""
    kind: str | None = None
    """The kind of its values; None for a switch."""
    const: Any = None
    """What a switch sets."""
    nargs: str | int | None = None
    choices: list[Any] | None = None


RENAMED = {
    "num_experts": "num_moe_experts",
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
    "fp8_param_gather": "fp8_param",
    "fp4_param_gather": "fp4_param",
    "cuda_graph_scope_deprecated": "cuda_graph_scope",
    "num_virtual_stages_per_pipeline_rank": "virtual_pipeline_model_parallel_size",
    "te_rng_tracker": "use_te_rng_tracker",
    "seed": "inference_sampling_seed",
    "skip_train": "forward_only",
}
"""Destinations whose field has another name."""
_DESTS = {field: dest for dest, field in RENAMED.items()}


class BadValue(ValueError):
    """Megatron's parser would refuse the value. The message reads on from the flag's name."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint


class FlagTable:
    """The options of one release."""

    def __init__(self, version: str) -> None:
        with open(os.path.join(os.path.dirname(__file__), "flags.json"), encoding="utf-8") as file:
            table = json.load(file)
        self.version = version
        self.flags = {name: Flag(**row) for name, row in table["flags"].items()}
        self.defaults: dict[str, Any] = table["defaults"]

    def dest_of(self, field: str) -> str | None:
        dest = _DESTS.get(field, field)
        return dest if dest in self.defaults else None

    def names_of(self, dest: str) -> list[str]:
        return [name for name, flag in self.flags.items() if flag.dest == dest]

    def spell(self, field: str, value: Any) -> str:
        """Say with flags how to give a field a value."""
        names = self.names_of(self.dest_of(field) or "")
        if not names:
            return f"{field}: {show(value)}"
        if self.flags[names[0]].kind is None:
            wanted = [name for name in names if self.flags[name].const == value]
            return wanted[0] if wanted else f"remove {names[0]}"
        if value is None:
            return f"remove {names[0]}"
        if self.flags[names[0]].nargs and isinstance(value, list):
            return " ".join([names[0], *map(str, value)])
        text = str(value).replace(" ", "")
        return f"{names[0]} {text if re.fullmatch('[-+.0-9A-Za-z_]+', text) else repr(text)}"


def convert(flag: Flag, words: list[str]) -> Any:
    """The value that the words after a flag give its destination."""
    if flag.kind is None:
        if words:
            raise BadValue(f"takes no value, but is given {show(' '.join(words))}")
        return flag.const
    if not words and flag.nargs != "*":
        raise BadValue("needs a value")
    wanted = flag.nargs or 1
    if isinstance(wanted, int) and len(words) != wanted:
        raise BadValue(f"takes {wanted} value{'s' * (wanted > 1)}, not {show(' '.join(words))}")
    values = [_one_value(flag, word) for word in words]
    return values if flag.nargs else values[0]


def _one_value(flag: Flag, word: str) -> Any:
    assert flag.kind is not None
    parse, noun = _KINDS[flag.kind]
    try:
        value = parse(word)
    except PatternError as error:
        raise BadValue(f"is {show(word)}, which is no pattern: {error}") from None
    except BadValue:
        raise
    except (ValueError, RecursionError):
        raise BadValue(f"must be {noun}, not {show(word)}") from None
    if flag.choices is not None and value not in flag.choices:
        choices = [str(choice) for choice in flag.choices]
        meant = suggest(word, choices)
        message = f"must be one of {', '.join(choices)}, not {show(word)}"
        raise BadValue(message, meant and f"Did you mean {meant}?")
    return value


def _pattern(word: str) -> int | list[int]:
    if "[" not in word:
        return int(word)
    if stray := re.search(r"[^0-9,\[\]()+*]", word):
        message = f"is {show(word)}, but Megatron allows no {show(stray[0])} in a pattern"
        raise BadValue(message, "Use only digits and ,[]()+* with no spaces or inner quotes.")
    return parse_pattern(word)


_KINDS: dict[str, tuple[Any, str]] = {
    "text": (str, "text"),
    "int": (int, "a whole number"),
    "float": (float, "a number"),
    "json": (json.loads, "JSON"),
    "ints": (lambda word: [*map(int, word.strip("()").split(","))], "numbers such as 128,0"),
    "pattern": (_pattern, "a whole number or a pattern"),
}
