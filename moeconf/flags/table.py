"""Megatron's options in one release, and how its parser reads their values."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from moeconf.config.patterns import PatternError, parse_pattern
from moeconf.config.plain import show
from moeconf.config.suggestions import suggest
from moeconf.config.versions import MINORS, Minor, Span, minor_of
from moeconf.flags.stored import stored_tables

Row = TypeVar("Row")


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


class BadChoice(BadValue):
    def __init__(self, word: str, choices: list[str]) -> None:
        meant = suggest(word, choices)
        self.word, self.choices = word, choices
        message = f"must be one of {', '.join(choices)}, not {show(word)}"
        super().__init__(message, meant and f"Did you mean {meant}?")


class FlagTable:
    """The options of one release."""

    def __init__(self, version: str) -> None:
        self.version, self.minor = version, minor_of(version)
        table = stored_tables()[self.minor]
        self.flags = {name: Flag(**row) for name, row in table["flags"].items()}
        self.defaults: dict[str, Any] = table["defaults"]

    @functools.cached_property
    def off(self) -> dict[str, Any]:
        """What each destination of any release holds when no flag sets it.

        One that this release lacks has its default in the nearest that has it.
        """
        place = MINORS.index(self.minor)
        nearest_last = sorted(MINORS, key=lambda minor: -abs(MINORS.index(minor) - place))
        tables = (stored_tables()[minor]["defaults"] for minor in nearest_last)
        return {dest: value for defaults in tables for dest, value in defaults.items()}

    def rows(self, ranged: Mapping[Row, Span]) -> list[Row]:
        """The rows of a table that hold in this release."""
        return [row for row, span in ranged.items() if self.minor in span]

    def dest_of(self, field: str) -> str | None:
        names = _DESTS.get(field, field), field
        return next((name for name in names if name in self.defaults), None)

    def names_of(self, dest: str) -> list[str]:
        return [name for name, flag in self.flags.items() if flag.dest == dest]


def releases_with(name: str, word: str | None = None) -> list[Minor]:
    """The releases whose parser has a flag and, if one is given, lists `word` among its choices."""
    rows = {minor: stored_tables()[minor]["flags"].get(name) for minor in MINORS}
    return [
        minor
        for minor, row in rows.items()
        if row and (word is None or word in map(str, row.get("choices", ())))
    ]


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
        values = "value" if wanted == 1 else "values"
        raise BadValue(f"takes {wanted} {values}, not {show(' '.join(words))}")
    converted = [_one_value(flag, word) for word in words]
    return converted if flag.nargs else converted[0]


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
        raise BadChoice(word, [str(choice) for choice in flag.choices])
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
