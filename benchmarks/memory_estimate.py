"""Time what the memory estimate adds to `validate` on DeepSeek-V3.

    python benchmarks/memory_estimate.py

Each round is a fresh process. It validates without a device and then for an H100,
so that the difference holds the estimate's imports and its first, cold call.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 21
ONE_ROUND = """
import gc, json, sys, time
import moeconf

def validate(device):
    gc.collect()  # so that neither side pays for the garbage of the imports before it
    start = time.process_time()
    env = moeconf.Environment(gpus=2048, device=device)
    report = moeconf.validate("configs/deepseek-v3.yaml", env=env)
    return time.process_time() - start, report

moeconf.Environment(device="h100")  # looking up a name is no part of the estimate
validate(None)
without, _ = validate(None)
assert "moeconf.model.memory" not in sys.modules
first, report = validate("h100")

from moeconf.config.subject import Subject
from moeconf.model.memory import estimate

job = Subject.resolved(report.config.to_dict(), moeconf.Environment(2048, "h100"))
start = time.process_time()
for _ in range(50):
    estimate(job, 2048)
print(json.dumps([first - without, (time.process_time() - start) / 50]))
"""


def main() -> None:
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as cache:  # an installed package has its bytecode on disk
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", ONE_ROUND]
        _, *rounds = (
            json.loads(subprocess.check_output(command, cwd=root, env=env))
            for _ in range(ROUNDS + 1)
        )
    labels = ("added to validate, with its imports", "each further estimate")
    print(f"CPU time in {ROUNDS} processes")
    for label, times in zip(labels, zip(*rounds, strict=True), strict=True):
        low, median, high = (1000 * cut for cut in statistics.quantiles(times))
        print(f"{label}: median {median:.2f} ms (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
