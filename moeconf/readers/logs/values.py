"""From the value that Megatron printed for an argument to the flag that would give it."""

import ast
import contextlib
import functools
import json
import re
import warnings
from typing import Any

from moeconf.config.plain import plain
from moeconf.config.versions import MINORS
from moeconf.diagnostics import Location
from moeconf.flags.table import BadChoice, BadValue, Flag, FlagTable, convert
from moeconf.readers.megatron.words import Use, as_text, use_of

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "uint8": "fp8"}


def value_of(text: str) -> Any:
    """The value that Python printed as `text`."""
    if name := re.fullmatch(r"(?:torch|[A-Z][a-z]+[A-Z]\w+)\.(\w+)", text):
        return name[1]
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.literal_eval(re.sub(r"<\w+\.(\w+): [^<>]*>", r"'\1'", text))
    return text


def use_for(dest: str, value: Any, location: Location | None, flags: FlagTable) -> Use | None:
    """None for a value that needs no flag."""
    value = plain(value)
    value = [*map(plain, value)] if isinstance(value, list) else value
    if value is None or value == flags.defaults.get(dest) or value in ([], ""):
        return None
    for name, flag in _flags_by_dest(flags).get(dest, ()):
        if flag.kind is not None:
            return use_of(name, _as_words(value, flag), location, flags)
        if flag.const == value:
            return Use(name, [], location)
    return None


def can_be(dest: str, text: str) -> bool:
    """Whether Megatron may have printed this. Its parser has passed whatever is in the table."""
    if text in ("None", "True", "False"):
        return True
    tables = [flags for flags in _tables() if dest in _flags_by_dest(flags)]
    return not tables or any(_can_be_in(flags, dest, text) for flags in tables)


def _can_be_in(flags: FlagTable, dest: str, text: str) -> bool:
    value, default = value_of(text), flags.defaults.get(dest)
    if not text:
        return all(flag.kind == "text" and not flag.choices for _, flag in _flags_of(flags, dest))
    use = use_for(dest, value, None, flags)
    if use is None:
        return value == default or not isinstance(value, str)
    flag = flags.flags[use.name]
    if isinstance(value, str) and (flag.nargs or flag.kind == "text") and re.search(r"\s", text):
        # Of the texts that become a setting, only a layout has spaces.
        return dest.endswith("_layout") and re.fullmatch(r"[EtmL|,()*\d\s]+", text) is not None
    if isinstance(value, str) and flag.nargs and text.startswith("["):
        return False
    try:
        convert(flag, use.words or [])
    except BadChoice as refusal:
        return _may_be_a_forks(refusal.word, refusal.choices)
    except BadValue:
        return False
    return True


def _may_be_a_forks(word: str, choices: list[str]) -> bool:
    is_cut = any(choice.startswith(word) for choice in choices)
    is_run_on = any(re.match(f"{re.escape(choice)}[^_]", word) for choice in choices)
    return re.fullmatch(r"[\w-]+", word) is not None and not (is_cut or is_run_on)


def _as_words(value: Any, flag: Flag) -> str:
    if isinstance(value, str) and flag.choices and value not in flag.choices:
        return _DTYPES.get(value, value)
    if flag.kind == "json" and not isinstance(value, str):
        return json.dumps(value, default=str, skipkeys=True)
    return as_text(value)


def _flags_of(flags: FlagTable, dest: str) -> list[tuple[str, Flag]]:
    return _flags_by_dest(flags)[dest]


@functools.cache
def _tables() -> list[FlagTable]:
    return [FlagTable(minor) for minor in reversed(MINORS)]


@functools.lru_cache(maxsize=32)
def _flags_by_dest(flags: FlagTable) -> dict[str, list[tuple[str, Flag]]]:
    by_dest: dict[str, list[tuple[str, Flag]]] = {}
    for name, flag in flags.flags.items():
        by_dest.setdefault(flag.dest, []).append((name, flag))
    return by_dest
