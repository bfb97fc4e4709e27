"""Write the flag tables in moeconf/flags from Megatron's own argument parser.

    python -m scripts.generate_flag_table        # needs megatron-core and torch

It records the release that Python imports, so run it once with each on PYTHONPATH. A table holds
facts only: each option's spellings, destination, type, arity, choices and default.
"""

import argparse
import enum
import importlib.util
import json
import signal
import sys
import typing
from pathlib import Path
from typing import Any
from unittest import mock

import typing_extensions

from moeconf.flags.stored import BASE, Table, stored_tables

FOLDER = Path(__file__).parents[1] / "moeconf" / "flags"

# Megatron's converter functions, by name, and the kinds of value that table.py reads for them.
KINDS = {
    "int": "int",
    "float": "float",
    "str": "text",
    "bool": "text",
    "enum_type_handler": "text",
    "_parse_cuda_graph_modules_arg": "text",
    "_parse_triton_autotune_block_size": "text",
    "loads": "json",
    "tuple_type": "ints",
    "moe_freq_type": "pattern",
    "la_freq_type": "pattern",
    "no_rope_freq_type": "pattern",
    "compress_ratios_type": "pattern",
}


def real_parser() -> argparse.ArgumentParser:
    if not hasattr(typing, "override"):  # Megatron declares Python 3.12, and needs only this of it
        typing.override = typing_extensions.override  # type: ignore[attr-defined]
    # The training package of 0.16 imports this sibling, which no wheel holds and no flag needs.
    if "megatron.rl" not in sys.modules and importlib.util.find_spec("megatron.rl") is None:
        sys.modules["megatron.rl.parallel_utils"] = mock.Mock()
    from megatron.training.arguments import add_megatron_arguments

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add_megatron_arguments(parser)
    return parser


def plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def describe(action: argparse.Action, spelling: str) -> dict[str, Any]:
    row: dict[str, Any] = {"dest": action.dest}
    if isinstance(action, argparse.BooleanOptionalAction):
        return row | {"const": not spelling.startswith("--no-")}
    if action.nargs == 0:
        return row | {"const": action.const}
    if action.dest == "cuda_graph_scope":  # a lambda looks its words up in an enum
        scopes = importlib.import_module("megatron.core.transformer.enums").CudaGraphScope
        return row | {"kind": "text", "nargs": action.nargs, "choices": [*plain([*scopes]), "full"]}
    row["kind"] = KINDS[getattr(action.type, "__name__", "str")]
    if action.nargs is not None:
        row["nargs"] = action.nargs
    # Signals are left open, since their names depend on the operating system.
    if action.choices is not None and not isinstance(action.default, signal.Signals):
        row["choices"] = plain(list(action.choices))
    return row


def imported_release() -> str:
    real_parser()
    return ".".join(importlib.import_module("megatron.core").__version__.split(".")[:2])


def build_table() -> Table:
    parser = real_parser()
    defaults = {dest: plain(value) for dest, value in vars(parser.parse_args([])).items()}
    flags = {
        spelling: describe(action, spelling)
        for action in parser._actions
        for spelling in action.option_strings
    }
    return {"flags": dict(sorted(flags.items())), "defaults": dict(sorted(defaults.items()))}


def differences(tables: dict[str, Table]) -> dict[str, Any]:
    """Each release against its neighbour, working outwards from the base."""
    minors = sorted(tables)
    base = minors.index(BASE)
    found = {}
    for index in [*reversed(range(base)), *range(base + 1, len(minors))]:
        neighbour = minors[index + 1 if index < base else index - 1]
        new, old = tables[minors[index]], tables[neighbour]
        lacks = [key for section, rows in old.items() for key in rows if key not in new[section]]
        found[minors[index]] = {"from": neighbour, "lacks": sorted(lacks)} | {
            section: {
                key: row
                for key, row in sorted(rows.items())
                if json.dumps(old[section].get(key, "absent")) != json.dumps(row)
            }
            for section, rows in new.items()
        }
    return found


def render(value: Any, levels: int, indent: str = "") -> str:
    """One entry a line, so that a new Megatron release makes a readable diff."""
    if not (levels and value and isinstance(value, dict | list)):
        return json.dumps(value)
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    lines = [f'{inner}"{key}": {render(row, levels - 1, inner)}' for key, row in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def write(tables: dict[str, Table]) -> None:
    for name, text in (
        ("flags.json", render(tables[BASE], 2)),
        ("differences.json", render(differences(tables), 3)),
    ):
        (FOLDER / name).write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    write(stored_tables() | {imported_release(): build_table()})
