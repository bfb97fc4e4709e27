"""Check configs, and report every finding at its line."""

import argparse
import json
import sys

from moeconf.cli import output
from moeconf.cli.files import add_file_options, check_file


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser, several=True)
    parser.add_argument("--format", choices=("text", "json", "github"), default="text")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")


def run(args: argparse.Namespace) -> int:
    as_json, failures = [], 0
    for path in args.files:
        checked = check_file(args, path)
        passed = checked.report.ok and not (args.strict and checked.report.warnings)
        failures += not passed
        if args.format == "json":
            as_json.append(output.as_json(checked, passed))
            continue
        if args.format == "github":
            sys.stdout.writelines(f"{line}\n" for line in output.annotations(checked))
        else:
            output.print_findings(checked, sys.stdout)
        output.print_verdict(checked, passed, sys.stdout)
    if args.format == "json":
        print(json.dumps({"files": as_json}, indent=2))
    elif len(args.files) > 1:
        print(f"{output.count(len(args.files), 'file')} checked, {failures} failed")
    return 1 if failures else 0
