"""Show a config's rank grids, pipeline stages, parameters, peak memory and backend."""

import argparse
import json

from moeconf.cli.files import add_file_options, check_file, config_or_findings
from moeconf.cli.output import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from moeconf.cli.tables import as_text
    from moeconf.planning.explanation import explanation

    checked = check_file(args)
    if config_or_findings(checked) is None:
        return 1
    summary = explanation(checked.complete())
    if args.format == "json":
        print(json.dumps(summary, indent=2))
        return 0
    lines = as_text(summary).splitlines() + [f"note: {note}" for note in checked.notes]
    print("\n".join(map(printable, lines)))
    return 0
