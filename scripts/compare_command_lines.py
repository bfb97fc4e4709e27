"""Compare moeconf with Megatron's own parser and checks on mutated command lines.

    python -m scripts.compare_command_lines [--cases N] [--seed N] [MODEL_ARGS.yaml ...]

Needs megatron-core and torch. The files' variables come from this process. Each kind of
disagreement is printed once, with its count and its shortest example.
"""

import argparse
import dataclasses
import os
import random
import shlex
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from moeconf.formats.document import parse_document
from moeconf.formats.megatron.words import Expander, uses_in_mapping
from moeconf.formats.source import read_source
from moeconf.releases import DEFAULT
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from scripts.generate_flag_table import real_parser
from tests.formats.mutations import disagreement, random_flag, random_target


def flags_of(path: str) -> list[list[str]]:
    document = parse_document(read_source(path))
    uses = uses_in_mapping(
        document, document.root["MODEL_ARGS"], Expander(os.environ.get), DEFAULT.flags
    )
    return [[use.name, *use.words] for use in uses if use.words is not None]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    real_parser()
    rng = random.Random(args.seed)
    bases = [flags_of(path) for path in args.files] or [
        [EXAMPLE_FLAGS.split()],
        [
            EXAMPLE_FLAGS.split(),
            ["--num-experts", "8", "--bf16", "--swiglu", "--disable-bias-linear"],
        ],
    ]
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(args.cases):
            base = rng.choice(bases)
            dropped = rng.choice(base) if args.files and rng.random() < 0.4 else []
            added = [word for _ in range(rng.randint(1, 4)) for word in random_flag(rng)]
            words = [word for flag in base if flag is not dropped for word in flag] + added
            env = dataclasses.replace(random_target(rng), gpus=rng.choice([8, 64, 128]))
            if outcome := disagreement(words, env, Path(folder, "flags.txt")):
                edit = f"base {bases.index(base)}, less {dropped[:1]}, plus {shlex.join(added)}"
                found[outcome[0]].append(f"{edit}\n    {outcome[1][:200]}")
    for kind, examples in sorted(found.items()):
        print(f"{len(examples)} x {kind}: {min(examples, key=len)}")
    print(f"{sum(map(len, found.values()))} of {args.cases} command lines disagree")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
