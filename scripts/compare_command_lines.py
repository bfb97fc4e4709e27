"""Compare moeconf with Megatron's own parser and checks on mutated command lines.

    python -m scripts.compare_command_lines [--cases N] [--seed N] [--record] [MODEL_ARGS.yaml ...]

Needs megatron-core and torch, and asks the release that Python imports, so run it once with each on
PYTHONPATH. The files' variables come from this process. Each kind of disagreement is printed once,
with its count and its shortest example.
"""

import argparse
import os
import random
import shlex
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from moeconf.flags.stored import stored_tables
from moeconf.readers.megatron.words import Expander, uses_in_mapping
from moeconf.releases import release
from moeconf.syntax.loader import Loader
from moeconf.syntax.parsing import parse_document
from scripts.generate_flag_table import build_table, imported_release
from tests.readers import verdicts
from tests.readers.mutations import BASES, EXAMPLES, Case, disagreement, judged, random_case
from tests.readers.oracle import ask_megatron


def flags_of(path: str, minor: str) -> str:
    document, table = parse_document(Loader().read(path)), release(minor).flags
    uses = uses_in_mapping(document, document.root["MODEL_ARGS"], Expander(os.environ.get), table)
    given = ([use.name, *use.words] for use in uses if use.words is not None)
    return " ".join(map(shlex.join, given))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--record", action="store_true", help="store the answers for the tests")
    args = parser.parse_args()
    if args.record and args.files:
        parser.error("--record takes no files")
    minor, rng = imported_release(), random.Random(args.seed)
    if stored_tables().get(minor) != build_table():
        parser.error(f"the flag table of {minor} is stale: run scripts.generate_flag_table")
    bases = {path: flags_of(path, minor) for path in args.files} or BASES
    plain = [Case(base, "", {}) for base in bases]
    cases, grown = plain + ([] if args.files else EXAMPLES), list(plain)
    answers, found = [], defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for index in range(max(args.cases, len(cases))):
            if index == len(cases):
                cases.append(random_case(rng, minor, rng.choice([plain, grown, grown])))
            case = cases[index]
            words, env = case.words(bases), case.env(minor)
            answers.append(answer := ask_megatron(words, env))
            report = judged(words, env, Path(folder, "flags.txt"))
            if report.ok and not isinstance(answer, str):
                grown.append(case)
            if outcome := disagreement(report, answer):
                kind, _, detail = outcome.partition(": ")
                found[kind].append((case, detail))
    if args.record:
        verdicts.write(minor, zip(cases, answers, strict=True))
    for kind, examples in sorted(found.items()):
        case, detail = min(examples, key=lambda example: len(example[0].added))
        print(f"{len(examples)} x {kind}: {case.base} {case.added}\n    {detail[:200]}")
    refused, differing = sum(isinstance(a, str) for a in answers), sum(map(len, found.values()))
    print(f"{minor}: {differing} of {len(cases)} command lines disagree; it refuses {refused}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
