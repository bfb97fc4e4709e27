"""Write moeconf/flags/flags.json from Megatron's own argument parser.

    python scripts/generate_flag_table.py        # needs megatron-core and torch

The table holds facts only: each option's spellings, destination, type, arity, choices and default.
"""

import argparse
import enum
import json
import signal
import typing
from pathlib import Path
from typing import Any

import typing_extensions

TABLE = Path(__file__).parents[1] / "moeconf" / "flags" / "flags.json"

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
    row["kind"] = KINDS[getattr(action.type, "__name__", "str")]
    if action.nargs is not None:
        row["nargs"] = action.nargs
    # Signals are left open, since their names depend on the operating system.
    if action.choices is not None and not isinstance(action.default, signal.Signals):
        row["choices"] = plain(list(action.choices))
    return row


def build_table() -> dict[str, dict[str, Any]]:
    parser = real_parser()
    defaults = {dest: plain(value) for dest, value in vars(parser.parse_args([])).items()}
    flags = {
        spelling: describe(action, spelling)
        for action in parser._actions
        for spelling in action.option_strings
    }
    return {"flags": dict(sorted(flags.items())), "defaults": dict(sorted(defaults.items()))}


def render(table: dict[str, dict[str, Any]]) -> str:
    """One entry a line, so that a new Megatron release makes a readable diff."""
    sections = [
        f' "{name}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in entries.items())
        + "\n }"
        for name, entries in table.items()
    ]
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(render(build_table()), encoding="utf-8")
