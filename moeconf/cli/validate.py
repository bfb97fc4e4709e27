"""Check configs, and report every finding at its line."""

import argparse
import itertools
import json
import sys
from typing import Any

from moeconf.cli import output
from moeconf.cli.files import add_file_options, check_file, environments
from moeconf.cli.releases import change_lines, changes
from moeconf.diagnostics import Report


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser, several=True)
    parser.add_argument("--format", choices=("text", "json", "github"), default="text")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument("--require-complete", action="store_true", help="fail a partial check")
    parser.add_argument(
        "--skip-unrelated", action="store_true", help="pass over files that are no Megatron config"
    )


def run(args: argparse.Namespace) -> int:
    as_json: dict[str, list[Any]] = {"files": []}
    failures, skipped = 0, []
    for path in args.files:
        results = [check_file(args, path, env=env) for env in environments(args)]
        if args.skip_unrelated and results[0].is_unrelated:
            skipped.append(path)
            continue
        passed = [_passes(checked.report, args) for checked in results]
        failures += not all(passed)
        upgrades = [changes(*pair) for pair in itertools.pairwise(results)]
        if args.format == "json":
            as_json["files"] += map(output.as_json, results, passed)
            if upgrades:
                as_json.setdefault("changes", []).extend(upgrades)
            continue
        for checked, verdict in zip(results, passed, strict=True):
            if args.format == "github":
                sys.stdout.writelines(f"{line}\n" for line in output.annotations(checked))
            else:
                output.print_findings(checked, sys.stdout)
            output.print_verdict(checked, verdict, sys.stdout)
        for upgrade in upgrades:
            print("\n".join(map(output.printable, change_lines(upgrade))))
    if args.format == "json":
        print(json.dumps(as_json | ({"skipped": skipped} if skipped else {}), indent=2))
    elif len(args.files) > 1 or skipped:
        checked_files = output.count(len(args.files) - len(skipped), "file")
        others = f", {len(skipped)} passed over as no Megatron config" if skipped else ""
        print(f"{checked_files} checked, {failures} failed{others}")
    return 1 if failures else 0


def _passes(report: Report, args: argparse.Namespace) -> bool:
    if (args.strict and report.warnings) or (args.require_complete and not report.complete):
        return False
    return report.ok
