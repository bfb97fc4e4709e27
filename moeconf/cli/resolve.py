"""Print the flat, resolved config of a file in any readable format."""

import argparse
import json
import sys
from typing import Any

from moeconf.cli import output
from moeconf.cli.files import add_file_options, check_file
from moeconf.config.versions import USUAL


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser)
    parser.add_argument("--format", choices=("yaml", "json"), default="yaml")


def run(args: argparse.Namespace) -> int:
    checked = check_file(args)
    output.print_findings(checked, sys.stderr)
    report = checked.report
    if not report.ok:
        return 1
    notes = list(checked.notes)
    if report.config is None:
        notes.append("this is part of a config: fields that the trainer fills in are left out")
    values = report.config.to_dict() if report.config else report.values
    if checked.megatron == USUAL:
        values.pop("megatron_version", None)
    for note in notes:
        print(f"note: {output.printable(note)}", file=sys.stderr)
    print(json.dumps(values, indent=2) if args.format == "json" else _as_yaml(values))
    return 0


def _as_yaml(values: dict[str, Any]) -> str:
    import yaml

    # Lists of scalars stay on one line, and each field is dumped alone so that none gets an alias.
    return "".join(
        yaml.safe_dump({name: value}, default_flow_style=None if _nested(value) else False)
        for name, value in values.items()
    ).rstrip("\n")


def _nested(value: Any) -> bool:
    return isinstance(value, list | tuple | dict)
