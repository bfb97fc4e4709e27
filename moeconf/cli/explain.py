"""Show a config's rank grids, pipeline stages, parameters, memory floor and backend."""

import argparse
import json

from moeconf.cli.files import add_file_options, check_file, config_or_findings
from moeconf.cli.output import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from moeconf.cli.tables import as_text
    from moeconf.model.summary import summarize

    checked = check_file(args)
    if (config := config_or_findings(checked)) is None:
        return 1
    summary = summarize(config.to_dict(), checked.env)
    if args.format == "json":
        print(json.dumps(summary | {"notes": checked.notes}, indent=2))
        return 0
    lines = as_text(summary).splitlines() + [f"note: {note}" for note in checked.notes]
    print("\n".join(map(printable, lines)))
    return 0
