"""Megatron's parsed arguments: an argparse `Namespace`, or the dotted table in a job's log."""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from moeconf.config.plain import plain
from moeconf.config.versions import MINORS, USUAL, Minor
from moeconf.diagnostics import Location
from moeconf.flags.stored import stored_tables
from moeconf.flags.table import Flag, FlagTable
from moeconf.gaps import Gap, Missing
from moeconf.readers.megatron import read_flags
from moeconf.readers.megatron.words import Use, as_text, use_of
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS, Place
from moeconf.releases import release
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.limits import Refusal
from moeconf.syntax.source import Source

_Table = dict[str, tuple[Any, Location | None]]
# A launcher may put its own prefix before a row, and the longest names leave no room for dots.
_ROW = re.compile(r".{0,120}?(?<![\w.])(\w++(?= \.++(?: |$))|\w{48,}+(?=  )) \.*+(.*)")
_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "uint8": "fp8"}
_FEWEST_OF_A_WHOLE_TABLE = 300
"""Every release has more arguments than this."""


def read(file: File) -> list[Reading]:
    root, reading = file.document.root, Reading()
    if isinstance(root, Source):
        table = arguments_in(file)
    else:
        table = {name: (value, None) for name, value in vars(root).items()}
    is_whole = len(table) >= _FEWEST_OF_A_WHOLE_TABLE
    if is_whole and file.version is None and (minor := _release_of(table)) != USUAL:
        file = file._replace(overrides={**file.overrides, "megatron_version": minor})
        reading.notes.append(f"these are the arguments of Megatron {minor}")
    flags = release(file.version).flags
    if table.keys().isdisjoint(flags.defaults):
        raise Refusal(NOT_A_CONFIG, "none of these arguments is Megatron's")
    # `validate_args` adds this, once its checks have passed.
    was_validated = "data_parallel_size" in table
    gpus, location = table.get("world_size", (None, None))
    if type(gpus) is int and gpus > 0:
        reading.gpus, reading.places["gpus"] = gpus, Place(location, f"world_size: {gpus}")
        file = file._replace(env=dataclasses.replace(file.env, gpus=file.env.gpus or gpus))
    if isinstance(root, Source) and not (is_whole and max(table) >= "world_size"):
        reading.gaps.append(Gap(Missing.LOG_ROWS))
    read_flags(_uses(table, flags), file, reading)
    if was_validated or reading.gaps:
        # Those checks would misread what they have themselves derived, or what was cut off.
        del reading.views["flags"]
    if reading.gaps:
        _leave_the_rest_open(reading, flags, table)
    return [reading]


def arguments_in(file: File) -> _Table:
    """The rows of a log's table."""
    if "table" not in file.cache:
        file.cache["table"] = dict(_rows(file.document.root))
    table: _Table = file.cache["table"]
    return table


def _rows(source: Source) -> Iterator[tuple[str, tuple[Any, Location]]]:
    for number, line in enumerate(source.lines(), start=1):
        if row := _ROW.match(line):
            place = Location(source.path, number, row.start(1) + 1)
            yield row[1], (_value(row[2].strip()), place)


def _value(text: str) -> Any:
    """The value that Python printed as `text`."""
    if name := re.fullmatch(r"(?:torch|[A-Z][a-z]+[A-Z]\w+)\.(\w+)", text):
        return name[1]
    if len(text) < 100_000:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"<\w+\.(\w+): [^<>]*>", r"'\1'", text))
    return text


def _release_of(table: _Table) -> Minor:
    """The release whose arguments differ least from these."""
    tables = stored_tables()
    return min(MINORS, key=lambda minor: len(table.keys() ^ tables[minor]["defaults"].keys()))


def _uses(table: _Table, flags: FlagTable) -> Iterator[Use]:
    """The flags that would give these values."""
    names: dict[str, list[tuple[str, Flag]]] = {}
    for name, flag in flags.flags.items():
        names.setdefault(flag.dest, []).append((name, flag))
    for dest, (value, location) in table.items():
        if dest not in names:
            continue
        value = plain(value)
        value = [*map(plain, value)] if isinstance(value, list) else value
        if value is None or value == flags.defaults[dest] or value in ([], ""):
            continue
        for name, flag in names[dest]:
            if flag.kind is None and flag.const == value:
                yield Use(name, [], location)
            elif flag.kind is not None:
                yield use_of(name, _as_words(value, flag), location, flags)
            else:
                continue
            break


def _as_words(value: Any, flag: Flag) -> str:
    if isinstance(value, str) and flag.choices and value not in flag.choices:
        return _DTYPES.get(value, value)
    return (
        json.dumps(value, default=str)
        if flag.kind == "json" and not isinstance(value, str)
        else as_text(value)
    )


def _leave_the_rest_open(reading: Reading, flags: FlagTable, table: _Table) -> None:
    """In an excerpt, an argument that is not shown is unknown, and not at its default."""
    stated = reading.values.keys() - reading.defaulted()
    unseen = {name for name in FIELDS if flags.dest_of(name) not in table} - stated
    for name in unseen:
        reading.values.pop(name, None)
    reading.leave_open(unseen)
