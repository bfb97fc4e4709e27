"""Check the launch files of evidence/launches.jsonl, from other people's repositories. None is run.

python -m scripts.sweep_launches ../checkouts        # holds OWNER/NAME, at each row's commit

Prints each failure and each labelled value that is missed, and then a row of counts for each
repository. Exits with 1 if a supported file has an error that evidence/launch-errors.jsonl does not
list as true, or if another trainer's file gets anything but one refusal.
"""

import argparse
import contextlib
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from moeconf import Environment
from moeconf.checking import Checked, check
from scripts.evidence import EVIDENCE, rows_of

SUPPORTED = ("supported", "complete", "partial", "errors", "refused", "labelled", "matching")
OTHERS = ("others", "one refusal")

Row = dict[str, Any]


def check_row(row: Row) -> Checked:
    """A row's `args` are `--gpus N`, and then the script's own after `--`."""
    args = row.get("args", [])
    gpus = int(args[1]) if args[:1] == ["--gpus"] else None
    script_args = args[args.index("--") + 1 :] if "--" in args else []
    return check(row["path"], env=Environment(gpus=gpus), script_args=script_args)


def outcome(checked: Checked) -> str:
    if checked.refusal:
        return "refused"
    if not checked.report.ok:
        return "errors"
    return "complete" if checked.report.complete else "partial"


def count_supported(row: Row, checked: Checked, true_codes: list[str]) -> Counter[str]:
    name, report = f"{row['repo']}/{row['path']}", checked.report
    counts = Counter(["supported", outcome(checked)])
    for found in report.errors:
        is_unconfirmed = not checked.refusal and found.code not in true_codes
        counts["faults"] += is_unconfirmed
        print(f"{name}: {'unconfirmed ' if is_unconfirmed else ''}{found.code}: {found.message}")
    if "fields" in row:
        misses = [
            f"{field} is {report.values.get(field, 'unknown')}, not {value}"
            for field, value in row["fields"].items()
            if report.values.get(field, ...) != value
        ]
        if report.ok != (row["verdict"] == "clean"):
            misses.append(f"the verdict is not {row['verdict']}")
        if misses:
            print(f"{name}: miss: {'; '.join(misses)}")
        counts.update(labelled=1, matching=not misses)
    return counts


def count_other(row: Row, checked: Checked) -> Counter[str]:
    if checked.refusal and len(checked.report.diagnostics) == 1:
        return Counter(OTHERS)
    print(f"{row['repo']}/{row['path']}: not refused, though it is for {row['trainer']}")
    return Counter(["others", "faults"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkouts", type=Path)
    checkouts = parser.parse_args().checkouts
    rows = rows_of(EVIDENCE / "launches.jsonl")
    if absent := sorted({row["repo"] for row in rows if not (checkouts / row["repo"]).is_dir()}):
        parser.error(f"{checkouts} lacks {', '.join(absent)}")
    confirmed = rows_of(EVIDENCE / "launch-errors.jsonl")
    true_codes = {(row["repo"], row["path"]): row["codes"] for row in confirmed}

    table: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        with contextlib.chdir(checkouts / row["repo"]):
            checked = check_row(row)
        if row["supported"]:
            known = true_codes.get((row["repo"], row["path"]), [])
            table[row["repo"]] += count_supported(row, checked, known)
        else:
            table[row["repo"]] += count_other(row, checked)

    total = sum(table.values(), Counter[str]())
    columns = (*SUPPORTED, *OTHERS)
    print(f"\n| repository | {' | '.join(columns)} |\n|---{'|---:' * len(columns)}|")
    for name, counts in [*sorted(table.items(), key=lambda item: item[0].lower()), ("all", total)]:
        print(f"| {name} | {' | '.join(str(counts[column]) for column in columns)} |")
    return 1 if total["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
