"""Compare moeconf with the Megatron on the path, over checkpoints that it saves and loads.

python -m scripts.compare_resuming [--drawn 200] [--seed 0] [--gpus 2]

Without --drawn, the cases are those of the tests. Each is judged twice: from the checkpoint, and
from a script with both launches.
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scripts.generate_flag_table import imported_release
from tests.resuming import verdicts
from tests.resuming.cases import Case, drawn
from tests.resuming.chosen import CHOSEN


def cases_that_start(cases: Iterator[Case], root: Path, release: str, gpus: int) -> Iterator[Case]:
    """Those whose launches would both start without a checkpoint."""
    for case in cases:
        launches = (case.saving("nowhere"), case.loading("nowhere"))
        if all(
            launch.gpus <= gpus and verdicts.judged(root, launch, release=release).ok
            for launch in launches
        ):
            yield case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drawn", type=int, help="how many random cases")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpus", type=int, default=2, help="the most ranks of a launch")
    options = parser.parse_args()
    release = imported_release()
    cases = drawn(options.seed) if options.drawn else (case for case, _ in CHOSEN)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        starting = cases_that_start(cases, root, release, options.gpus)
        answers = verdicts.ask_megatron(list(itertools.islice(starting, options.drawn)), root)
        wrong = 0
        for answer in answers:
            for judge in (verdicts.from_the_checkpoint, verdicts.from_the_script):
                if not verdicts.agrees(answer, report := judge(answer, root, release)):
                    wrong += 1
                    print(answer.case, f"Megatron: {answer.stop}", *report.diagnostics, sep="\n  ")
    failing = sum(answer.fails for answer in answers)
    print(f"{release}: {len(answers)} loads, of which {failing} fail; {wrong} verdicts differ")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
