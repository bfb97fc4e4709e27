"""Check every Megatron recipe in checkouts of the trainers' repositories. None is ever run.

python -m scripts.sweep_recipes ../slime ../verl

Prints each error, and then a row of counts for each repository. Exits with 1 if a recipe misses
a value of evidence/recipes.jsonl, which holds for the commits that docs/evidence.md names.
"""

import argparse
import contextlib
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from moeconf.checking import check
from moeconf.readers.catalogue import entries
from moeconf.readers.hub import is_hub_id
from moeconf.readers.reading import ModelSource
from scripts.evidence import EVIDENCE, rows_of


class Repository(NamedTuple):
    package: str
    """A folder by which a checkout is recognised, whatever it is called."""
    patterns: tuple[str, ...]
    sign: str
    """What a recipe's path or text matches if it may be for Megatron."""


REPOSITORIES = {
    "slime": Repository("slime/utils", ("scripts/**/*.sh", "examples/**/*.sh"), "MODEL_ARGS"),
    "verl": Repository("verl/trainer", ("examples/**/*.sh",), "megatron"),
    "RL": Repository("nemo_rl", ("examples/**/*.yaml",), r"megatron|(?m:^defaults:)"),
    "ms-swift": Repository(
        "swift/megatron",
        ("examples/**/*.sh", "examples/**/*.yaml"),
        r"(?m)^[^#\n]*\bmegatron (sft|pt|rlhf|export)|^micro_batch_size:",
    ),
    "Megatron-LM": Repository("megatron/training", ("examples/**/*.sh",), r"pretrain_\w+\.py"),
}
COLUMNS = (
    *("recipes", "no job", "read", "complete", "public model", "complete of those"),
    *("with errors", "expected", "matching"),
)
NO_JOB = ("FIL003", "FIL007")


def recipes(repository: Repository) -> set[str]:
    paths = (path for pattern in repository.patterns for path in Path().glob(pattern))
    return {
        path.as_posix()
        for path in paths
        if path.is_file()
        and re.search(repository.sign, f"{path}\n{path.read_text('utf-8', errors='replace')}")
    }


def is_public(model: ModelSource) -> bool:
    """A hub id, or a folder that is named after a model, whether the catalogue has it or not."""
    folder = Path(model.name).name
    has_a_size = re.search(r"(?i)-\d[\d.]*B\b", folder)
    is_a_relative = any(folder.lower().startswith(entry.base.lower()) for entry in entries())
    return bool(model.matched_by_name or is_hub_id(model.name) or has_a_size or is_a_relative)


def sweep(
    name: str, expected: dict[str, dict[str, Any]], warnings: bool, partial: bool
) -> Counter[str]:
    """Check the recipes below the working directory, print what is wrong, and count."""
    counts = Counter({"expected": len(expected)})
    for path in sorted(recipes(REPOSITORIES[name]) | expected.keys()):
        checked = check(path)
        report = checked.report
        counts["recipes"] += 1
        if not report.values and report.errors and report.errors[0].code in NO_JOB:
            counts["no job"] += 1
            if path not in expected:
                continue
        else:
            counts["read"] += bool(report.values)
            counts["complete"] += report.complete
            counts["with errors"] += not report.ok
        if any(map(is_public, checked.models)):
            counts["public model"] += 1
            counts["complete of those"] += report.complete
            if partial and not report.complete:
                print(f"{name}/{path}: partial: {', '.join(report.missing)}")
        for found in report.diagnostics if warnings else report.errors:
            place = " ({}:{})".format(*found.location) if found.location else ""
            print(f"{name}/{path}: {found.severity} {found.code}: {found.message}{place}")
        misses = [
            f"{field} is {report.values.get(field, 'unknown')}, not {value}"
            for field, value in expected.get(path, {}).items()
            if report.values.get(field, ...) != value
        ]
        if misses:
            print(f"{name}/{path}: miss: {'; '.join(misses)}")
        counts["matching"] += path in expected and not misses
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument(
        "--expected",
        type=Path,
        default=EVIDENCE / "recipes.jsonl",
        help="JSON lines with repo, path and fields",
    )
    parser.add_argument(
        "--partial", action="store_true", help="print what recipes with a public model lack"
    )
    parser.add_argument("--warnings", action="store_true", help="print warnings as well")
    args = parser.parse_args()
    rows = rows_of(args.expected)

    table = {}
    for checkout in args.checkouts:
        names = (name for name, r in REPOSITORIES.items() if (checkout / r.package).is_dir())
        if (name := next(names, None)) is None:
            parser.error(f"{checkout} is no checkout of {', '.join(REPOSITORIES)}")
        expected = {row["path"]: row["fields"] for row in rows if row["repo"] == name}
        with contextlib.chdir(checkout):
            table[name] = sweep(name, expected, args.warnings, args.partial)

    print(f"\n| repository | {' | '.join(COLUMNS)} |\n|---{'|---:' * len(COLUMNS)}|")
    for name, counts in table.items():
        print(f"| {name} | {' | '.join(str(counts[column]) for column in COLUMNS)} |")
    return any(counts["matching"] < counts["expected"] for counts in table.values())


if __name__ == "__main__":
    sys.exit(main())
