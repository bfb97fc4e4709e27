"""List the settings that differ between two jobs, and what that does to parameters and memory."""

import argparse
import itertools
import json
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from moeconf.cli import output
from moeconf.cli.files import FILE_HELP, add_check_options, check_file, for_one_release
from moeconf.config.plain import shorten
from moeconf.diagnostics import Report
from moeconf.syntax.loader import STANDARD_INPUT
from moeconf.syntax.scalars import yaml_text

_Section = dict[str, Any]
_WIDEST_VALUE = 40
_MOST_NAMES = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=FILE_HELP)
    parser.add_argument("b", metavar="B", help="another, in the same or any other format")
    add_check_options(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from moeconf.planning.comparison import comparison

    if args.a == args.b == STANDARD_INPUT:
        args.parser.error("only one of the two can be standard input")
    checks = [check_file(for_one_release(args, path), path) for path in (args.a, args.b)]
    errors = [checked.despite_memory().report.errors for checked in checks]
    for checked, found in zip(checks, errors, strict=True):
        output.print_findings(checked._replace(report=Report(found)), sys.stderr)
    if any(checked.refusal for checked in checks):
        return 1
    compared = comparison(*checks)
    if args.format == "json":
        print(json.dumps(compared, indent=2, default=str))
    else:
        print("\n".join(output.printable(line.rstrip()) for line in _lines(compared)))
    return 1 if any(errors) else 0


def _lines(compared: _Section) -> Iterator[str]:
    yield from _of_jobs(compared)
    yield ""
    yield from _effects(compared)
    for pair in compared["other_jobs"]:
        yield ""
        yield from _of_jobs(pair)
    for job in compared["unpaired_jobs"]:
        yield f"note: only {output.name_of(job['path'])} has the job {job['job']}"


def _of_jobs(pair: _Section) -> Iterator[str]:
    for side in ("a", "b"):
        job = f" ({pair[side]['job']})" if pair[side]["job"] else ""
        yield f"{side.upper()}: {output.name_of(pair[side]['path'])}{job}"
    groups = {
        "Settings": [row for row in pair["settings"] if row["stated"]],
        "Defaults and derived values": [row for row in pair["settings"] if not row["stated"]],
        "Other settings, as written": pair["other_settings"],
    }
    rows = []
    for title, group in groups.items():
        rows += [["", "", "", ""], [title, "A", "B", ""]] if group else []
        rows += [[f"  {row['name']}", *_values(row), row.get("affects") or ""] for row in group]
    yield from output.table(rows, "<<<<") if rows else ["", "No setting differs."]
    if names := pair["not_compared"]:
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        yield ""
        yield f"Not compared, as one file leaves them open: {', '.join(names[:_MOST_NAMES])}{more}"


def _values(row: _Section) -> list[str]:
    """Long values are cut, from just before the place where they part."""
    texts = [_text(row["a"]), _text(row["b"])]
    same = itertools.takewhile(bool, map(operator.eq, *texts))
    start = len(list(same)) - _WIDEST_VALUE // 3
    if start > 0 and max(map(len, texts)) > _WIDEST_VALUE:
        texts = [f"...{text[start:]}" for text in texts]
    return [shorten(text, _WIDEST_VALUE) for text in texts]


def _text(value: Any) -> str:
    if value is None:
        return "not set"
    return value if isinstance(value, str) and value else yaml_text(value)


def _effects(compared: _Section) -> Iterator[str]:
    parameters, memory, phases = compared["parameters"], compared["memory"], compared["phases"]
    rows = [
        ["", "A", "B", "change"],
        _effect("Parameters", parameters["total"], "{:,}".format),
        _effect("  active for a token", parameters["active"], "{:,}".format),
        _effect("Peak of a GPU in training, estimated", memory["peak"], _gib),
    ]
    for name, peak in phases.items():
        if name != "train":
            row = _effect(f"  in {name}", peak, _gib)
            for column, side in enumerate("ab", start=1):
                if peak[side] is None and memory["peak"][side] is not None:
                    row[column] = "no such phase"
            rows.append(row)
    if any(memory["verdict"].values()):
        rows.append(
            ["On the device", *(each or "unknown" for each in memory["verdict"].values()), ""]
        )
    yield from output.table(rows, "<>>>")
    if reason := parameters.get("unavailable") or memory.get("unavailable"):
        yield f"note: a figure is unknown: {reason}"
    if memory["gpus_assumed"]:
        counts = [f"{gpus} for {side.upper()}" for side, gpus in memory["gpus"].items() if gpus]
        yield f"note: without --gpus, a job gets the fewest that it can use: {', '.join(counts)}"
    for side, terms in memory["leaves_out"].items():
        if terms:
            yield f"note: the peak of {side.upper()} leaves out {', '.join(terms)}"


def _effect(label: str, figure: _Section, written: Callable[[int], str]) -> list[str]:
    a, b, change = figure["a"], figure["b"], figure["change"]
    values = ["unknown" if value is None else written(value) for value in (a, b)]
    if not change:
        return [label, *values, "" if change is None else "none"]
    share = f" ({change / a:+.1%})" if a else ""
    return [label, *values, f"{'+' if change > 0 else '-'}{written(abs(change))}{share}"]


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
