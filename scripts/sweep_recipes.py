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

from moeconf.checking import Checked, check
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
COLUMNS = ("recipes", "no job", "read", "complete", "with errors", "expected", "matching")
NO_JOB = ("FIL003", "FIL007")


def recipes(repository: Repository) -> set[str]:
    paths = (path for pattern in repository.patterns for path in Path().glob(pattern))
    return {
        path.as_posix()
        for path in paths
        if path.is_file()
        and re.search(repository.sign, f"{path}\n{path.read_text('utf-8', errors='replace')}")
    }


def check_recipe(path: str, models: list[Path]) -> Checked:
    """Where the recipe's model is not found, try the file whose name begins the model's."""
    checked = check(path)
    if missing := re.search(r"the model (\S+) is no local folder", "\n".join(checked.notes)):
        name = Path(missing[1]).name.lower()
        fitting = [model for model in models if name.startswith(model.stem.lower())]
        if fitting:
            return check(path, model=max(fitting, key=lambda model: len(model.stem)))
    return checked


def sweep(
    name: str, expected: dict[str, dict[str, Any]], models: list[Path], warnings: bool
) -> Counter[str]:
    """Check the recipes below the working directory, print what is wrong, and count."""
    counts = Counter({"expected": len(expected)})
    for path in sorted(recipes(REPOSITORIES[name]) | expected.keys()):
        report = check_recipe(path, models).report
        counts["recipes"] += 1
        if not report.values and report.errors and report.errors[0].code in NO_JOB:
            counts["no job"] += 1
            if path not in expected:
                continue
        else:
            counts["read"] += bool(report.values)
            counts["complete"] += report.complete
            counts["with errors"] += not report.ok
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
    parser.add_argument("--models", type=Path, help="a folder of files such as Qwen3-8B.json")
    parser.add_argument("--warnings", action="store_true", help="print warnings as well")
    args = parser.parse_args()
    rows = rows_of(args.expected)
    models = sorted(args.models.resolve().glob("*.json")) if args.models else []

    table = {}
    for checkout in args.checkouts:
        names = (name for name, r in REPOSITORIES.items() if (checkout / r.package).is_dir())
        if (name := next(names, None)) is None:
            parser.error(f"{checkout} is no checkout of {', '.join(REPOSITORIES)}")
        expected = {row["path"]: row["fields"] for row in rows if row["repo"] == name}
        with contextlib.chdir(checkout):
            table[name] = sweep(name, expected, models, args.warnings)

    print(f"\n| repository | {' | '.join(COLUMNS)} |\n|---{'|---:' * len(COLUMNS)}|")
    for name, counts in table.items():
        print(f"| {name} | {' | '.join(str(counts[column]) for column in COLUMNS)} |")
    return any(counts["matching"] < counts["expected"] for counts in table.values())


if __name__ == "__main__":
    sys.exit(main())
