"""Time `moeconf validate` on logs of 50 and 500 MB, as whole processes, and take their peak memory.

    python benchmarks/logs.py

Each log has Megatron's table, the steps of eight ranks with Ray's prefixes and colours, stray
bytes, a survived traceback in each MB, and a failure at its end. Time in proportion to the size
gives a ratio of 10, less the share of start-up.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from moeconf.flags.stored import stored_tables

ROOT = Path(__file__).parents[1]
MEGABYTES = (50, 500)
JOB = {
    "num_layers": 8,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_experts": 16,
    "expert_model_parallel_size": 16,
    "world_size": 8,
    "data_parallel_size": 8,
}
STEP = (
    "\x1b[36m(Worker pid={rank})\x1b[0m  [2026-01-02 03:04:05] iteration {step:8d}/  100000 | "
    "elapsed time per iteration (ms): 1234.5 | lm loss: 9.123456E+00 | grad norm: 1.234 |\n"
)
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in main\n    run()\n{}\n'
FAILURE = (
    "RuntimeError: world_size (8) is not divisible by expert_tensor_model_pipeline_parallel size"
)


def write_log(path: Path, megabytes: int) -> None:
    arguments = stored_tables()["0.20"]["defaults"] | JOB
    rows = (f"  {name} {'.' * (48 - len(name))} {arguments[name]}\n" for name in sorted(arguments))
    steps = "".join(STEP.format(rank=step % 8, step=step) for step in range(7000)).encode()
    block = (TRACEBACK.format("OSError: try again").encode() + b"\xff\xfe\n" + steps)[: 10**6 - 1]
    with path.open("wb") as log:
        log.write("".join(rows).encode())
        log.writelines([block + b"\n"] * megabytes)
        log.write(TRACEBACK.format(FAILURE).encode())


def measure(path: Path) -> tuple[float, float]:
    """CPU seconds and peak MB."""
    command = [sys.executable, "-m", "moeconf", "validate", str(path)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    if "PAR502 explains it" not in printed:
        raise SystemExit(f"the failure was not explained:\n{printed}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{size}.log") for size in MEGABYTES]
        for path, size in zip(paths, MEGABYTES, strict=True):
            write_log(path, size)
        results = [[measure(path) for path in paths] for _ in range(rounds)]
    for index, size in enumerate(MEGABYTES):
        seconds = statistics.median(each[index][0] for each in results)
        peak = max(each[index][1] for each in results)
        print(f"{size} MB: {seconds:.2f} s of CPU time, {peak:.0f} MB of memory")
    print(f"ratio: {statistics.median(large[0] / small[0] for small, large in results):.1f}")


if __name__ == "__main__":
    main()
