"""Print the flat, resolved config of a file in any readable format."""

import argparse
import json
import sys
from typing import Any

from moeconf.checking import Checked, check
from moeconf.cli import output
from moeconf.cli.files import add_file_options, check_file
from moeconf.config.catalog import ARCHITECTURE, declared
from moeconf.config.versions import USUAL
from moeconf.readers.spelling import as_override
from moeconf.releases import release
from moeconf.rules.launch.memory import MEMORY


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser)
    parser.add_argument(
        "--format",
        choices=("yaml", "json", "args"),
        default="yaml",
        help="args prints Megatron's flags, quoted for a shell",
    )


def run(args: argparse.Namespace) -> int:
    checked = check_file(args).despite_memory()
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
    if args.format == "args":
        text = _as_args(values, checked, notes)
    else:
        text = json.dumps(values, indent=2) if args.format == "json" else _as_yaml(values)
    for note in notes:
        print(f"note: {output.printable(note)}", file=sys.stderr)
    print(text)
    return 0


def _as_args(values: dict[str, Any], checked: Checked, notes: list[str]) -> str:
    from moeconf.flags.writing import as_flags
    from moeconf.rules.command_line.parser import required_flag_is_missing

    line = as_flags(values, release(checked.megatron).flags, checked.given)
    notes += [
        f"no flag of Megatron {checked.megatron} gives {as_override(name, value)}"
        for name, value in line.inexpressible.items()
    ]
    if "position_embedding_type" in line.by_field and not values.get("position_embedding_type"):
        base = as_override("rotary_base", values.get("rotary_base"))
        notes.append(f"the file gives no position_embedding_type, so rope is assumed, with {base}")
    if values.get("is_hybrid_model"):
        notes.append("a hybrid model also needs Megatron's script for those, and its --spec")
    unasked = [
        flag[0]
        for name, flags in line.by_field.items()
        if name not in ARCHITECTURE and name not in checked.given
        if values.get(name, ...) == declared(name).default
        for flag in flags
    ]
    if unasked:
        notes.append(
            f"the file does not ask for {', '.join(unasked)}. These keep the defaults of "
            "Megatron's config class; without them, those of its command line apply"
        )
    if "num_layers" in values:
        target = {"megatron_version": checked.megatron}
        notes += [
            f"with these flags alone, {found.message} ({found.code})"
            for found in check(
                line.words, None, checked.env, target, ignore=MEMORY
            ).report.diagnostics
            if found.severity == "error" or found.code == required_flag_is_missing.code
        ]
    return line.text()


def _as_yaml(values: dict[str, Any]) -> str:
    import yaml

    # Lists of scalars stay on one line, and each field is dumped alone so that none gets an alias.
    return "".join(
        yaml.safe_dump({name: value}, default_flow_style=None if _nested(value) else False)
        for name, value in values.items()
    ).rstrip("\n")


def _nested(value: Any) -> bool:
    return isinstance(value, list | tuple | dict)
