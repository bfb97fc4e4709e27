"""Megatron's parsed arguments: an argparse `Namespace`, or the dotted tables in a job's log.

tables.py gathers the rows, and values.py turns each into the flag that would give it.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from moeconf.config.versions import MINORS, USUAL, Minor
from moeconf.diagnostics import Location
from moeconf.flags.stored import stored_tables
from moeconf.flags.table import FlagTable
from moeconf.gaps import Gap, Missing
from moeconf.readers.logs.tables import FEWEST_OF_A_WHOLE_TABLE, Table
from moeconf.readers.logs.values import use_for, value_of
from moeconf.readers.megatron import read_flags
from moeconf.readers.megatron.parsing import STRUCTURAL
from moeconf.readers.megatron.words import Use
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS, Place
from moeconf.releases import release
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.limits import Refusal

Arguments = dict[str, tuple[Any, Location | None]]

_NEVER_PRINTED = frozenset(
    {"batch_size", "warmup", "model_parallel_size", "checkpoint_activations"}
    | {"recompute_activations", "enable_cuda_graph", "external_cuda_graph"}
    | {"cuda_graph_scope_deprecated"}
)
"""Megatron deletes these old spellings, once it has set the arguments that replace them."""
_MOST_NAMED_ROWS = 4


class PrintedArguments(NamedTuple):
    values: Arguments
    uses: list[Use]
    """The flags of Megatron's that would give them."""
    unknown: frozenset[str]
    """The rows that are damaged."""


Addition = Callable[[Reading, PrintedArguments, File], None]


def read_namespace(file: File) -> Reading:
    arguments: Arguments = {name: (value, None) for name, value in vars(file.document.root).items()}
    return _read(arguments, file, None)


def read_table(table: Table, file: File, add: Addition | None = None) -> Reading:
    """`add` is for a trainer that has arguments of its own in the table."""
    arguments = arguments_of(table, file.document.root.path)
    padded = arguments.get("padded_vocab_size", (None, None))
    if "vocab_size" not in table.rows or table.rows["vocab_size"].text == "None":
        if padded[0] is None and table.vocabulary:
            text, line, column, _ = table.vocabulary
            padded = value_of(text or ""), Location(file.document.root.path, line, column)
        if padded[0] is not None:
            arguments["vocab_size"] = padded
    return _read(arguments, file, table, add)


def arguments_of(table: Table, path: str) -> Arguments:
    return {
        name: (value_of(row.text), Location(path, row.line, row.column))
        for name, row in table.rows.items()
        if row.text is not None
    }


def _read(
    arguments: Arguments, file: File, table: Table | None, add: Addition | None = None
) -> Reading:
    reading, names = Reading(), table.rows.keys() if table else arguments.keys()
    is_whole = len(names) >= FEWEST_OF_A_WHOLE_TABLE
    printed_by = _release_of(names) if is_whole else None
    if printed_by not in (None, USUAL) and file.version is None:
        file = file._replace(overrides={**file.overrides, "megatron_version": printed_by})
        reading.notes.append(f"these are the arguments of Megatron {printed_by}")
    flags = release(file.version).flags
    if flags.defaults.keys().isdisjoint(names):
        raise Refusal(NOT_A_CONFIG, "none of these arguments is Megatron's")
    gpus, location = arguments.get("world_size", (None, None))
    if type(gpus) is int and gpus > 0:
        reading.gpus, reading.places["gpus"] = gpus, Place(location, f"world_size: {gpus}")
        file = file._replace(env=dataclasses.replace(file.env, gpus=file.env.gpus or gpus))
    unknown = _unknown_rows(table, printed_by, flags) if table else {}
    is_excerpt = table is not None and not is_whole
    if is_excerpt:
        reading.gaps.append(Gap(Missing.LOG_ROWS))
    uses = (use_for(name, *value_and_place, flags) for name, value_and_place in arguments.items())
    given = list(filter(None, uses))
    read_flags(given, file, reading, unknown=unknown)
    rows = [gap for gap in reading.gaps if gap.kind is Missing.LOG_ROW]
    if len(rows) > _MOST_NAMED_ROWS:
        reading.gaps = [gap for gap in reading.gaps if gap not in rows] + [Gap(Missing.LOG_ROWS)]
    # `validate_args` adds this, once its checks have passed.
    if "data_parallel_size" in names or unknown or reading.gaps:
        # Those checks would misread what they have themselves derived, or what was cut off.
        del reading.views["flags"]
    if is_excerpt:
        _leave_the_rest_open(reading, flags, arguments)
    elif table and add:
        damaged = frozenset(table.rows.keys() - table.readable())
        add(reading, PrintedArguments(arguments, given, damaged), file)
    return reading


def _release_of(names: Collection[str]) -> Minor:
    """The release whose arguments differ least from these, as far as the table goes."""
    first, last = min(names, key=str.lower), max(names, key=str.lower)

    def differences(minor: Minor) -> int:
        own = {name for name in stored_tables()[minor]["defaults"] if first <= name <= last}
        return len(own.symmetric_difference(names))

    return min(MINORS, key=differences)


def _unknown_rows(table: Table, printed_by: Minor | None, flags: FlagTable) -> dict[str, Gap]:
    """Those that are damaged or missing. Each is a gap if a setting depends on it."""
    damaged = table.rows.keys() - table.readable()
    if printed_by is None:
        absent = flags.defaults.keys() - table.rows.keys() - _NEVER_PRINTED - STRUCTURAL
        return dict.fromkeys(absent | damaged, Gap(Missing.LOG_ROWS))
    absent = stored_tables()[printed_by]["defaults"].keys() - table.rows.keys() - _NEVER_PRINTED
    return {name: Gap(Missing.LOG_ROW, name) for name in absent | damaged}


def _leave_the_rest_open(reading: Reading, flags: FlagTable, arguments: Arguments) -> None:
    """In an excerpt, an argument that is not shown is unknown, and not at its default."""
    stated = reading.values.keys() - reading.defaulted()
    unseen = {name for name in FIELDS if flags.dest_of(name) not in arguments} - stated
    for name in unseen:
        reading.values.pop(name, None)
    reading.leave_open(unseen)
