"""Ask a trainer's argparse parser what it declares, and what it makes of command lines."""

import argparse
import contextlib
import enum
import io
import json
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from moeconf.trainers.common.declared import Declared

RECORDINGS = Path(__file__).parents[2] / "tests" / "trainers" / "recorded"

# Converter functions, by name. Any other is of the kind "other".
_KINDS = {
    "int": "int",
    "float": "float",
    "str": "text",
    "string_to_bool": "bool",
    "bool_arg": "bool",
    "lower_str": "text",
    "loads": "json",
}
_KINDS_OF_CHOICES = {str: "text", int: "int"}


def plain(value: Any) -> Any:
    """The value as JSON can hold it."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a table cannot hold {value!r}")


def rows_of(parser: argparse.ArgumentParser, required: Iterable[str] = ()) -> dict[str, Any]:
    """A row for each spelling of each option. `required` are the words that the parser needs."""
    # Parsing converts a default that is text, and settles one that several options share.
    defaults = vars(parser.parse_args([*required]))
    return {
        spelling: row_of(action, spelling, None if action.required else defaults.get(action.dest))
        for spelling, action in sorted(parser._option_string_actions.items())
        if action.dest != "help"
    }


def row_of(action: argparse.Action, spelling: str, default: Any) -> dict[str, Any]:
    """The fields of a `Declared`, less those that are None."""
    row = Declared(
        kind=_kind(action),
        default=plain(default),
        nargs=action.nargs or None,
        const=plain(_const(action, spelling)),
        choices=None if action.choices is None else plain(list(action.choices)),
        dest=None if action.dest == spelling.lstrip("-").replace("-", "_") else action.dest,
        required=action.required or None,
    )
    return {name: value for name, value in row._asdict().items() if value is not None}


def _kind(action: argparse.Action) -> str | None:
    if action.nargs == 0:
        return None
    name = getattr(action.type, "__name__", "str")
    if name not in _KINDS and action.choices:  # the converter looks the word up among them
        return _KINDS_OF_CHOICES.get(type(next(iter(action.choices))), "other")
    return _KINDS.get(name, "other")


def _const(action: argparse.Action, spelling: str) -> Any:
    if isinstance(action, argparse.BooleanOptionalAction):
        return not spelling.startswith("--no-")
    return action.const


def parse(parser: argparse.ArgumentParser, words: list[str]) -> dict[str, Any] | None:
    """Each destination's value, or None if the parser refuses the words or leaves some over."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            values, left_over = parser.parse_known_args(words)
    except SystemExit:
        return None
    return None if left_over else plain(vars(values))


def random_words(action: argparse.Action, rng: random.Random) -> list[str]:
    """One use of an option. About one in twenty has a value that is no value of its kind."""
    spelling = rng.choice(action.option_strings)
    if action.nargs == 0 or (action.nargs == "?" and rng.random() < 0.3):
        return [spelling]
    count = rng.randint(1, 2) if action.nargs in ("+", "*") else 1
    values = [_random_value(action, rng) for _ in range(count)]
    if count == 1 and rng.random() < 0.2:
        return [f"{spelling}={values[0]}"]
    return [spelling, *values]


def _random_value(action: argparse.Action, rng: random.Random) -> str:
    if rng.random() < 0.05:
        return "wrong"
    if action.choices:
        return str(rng.choice(list(action.choices)))
    samples = {
        "int": ["1", "2", "8", "4096"],
        "float": ["0.5", "1", "1e-3"],
        "bool": ["true", "false", "True", "no", "1", "0"],
    }
    return rng.choice(samples.get(_kind(action) or "", ["one", "two"]))


def random_parses(
    parser: argparse.ArgumentParser,
    is_read: Callable[[str], bool],
    count: int,
    start: Iterable[str] = (),
) -> list[dict[str, Any]]:
    """Command lines of the destinations that moeconf reads, each with the values that it changes.

    The first line holds only the `start`, which is what the parser requires, and has all values.
    """
    rng = random.Random(0)
    actions = [action for action in parser._actions if is_read(action.dest)]
    defaults = parse(parser, [*start])
    assert defaults is not None
    parses = [{"words": [*start], "values": defaults}]
    for _ in range(count):
        words = [*start]
        for action in rng.sample(actions, 4):
            words += random_words(action, rng)
        values = parse(parser, words)
        if values is not None:
            values = {dest: value for dest, value in values.items() if value != defaults[dest]}
        parses.append({"words": words, "values": values})
    return parses


def write_recording(name: str, records: Iterable[dict[str, Any]]) -> None:
    RECORDINGS.mkdir(exist_ok=True)
    lines = "".join(json.dumps(record) + "\n" for record in records)
    (RECORDINGS / name).write_text(lines, encoding="utf-8")
    print(f"wrote {RECORDINGS / name}")
