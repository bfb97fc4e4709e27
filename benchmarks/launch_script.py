"""Time `moeconf validate` on a 300-line launch script beside a flat file, as whole processes.

python benchmarks/launch_script.py [--runs N]
"""

import argparse
import tempfile
from pathlib import Path

from startup import CONFIG, VALIDATE, Command, compare, print_ratio

LINES = 300
SETTINGS = """
    num-layers=48 hidden-size=2048 num-attention-heads=32 kv-channels=128 seq-length=4096
    max-position-embeddings=4096 micro-batch-size=1 global-batch-size=256 num-experts=128
    moe-router-topk=8 moe-ffn-hidden-size=768 moe-aux-loss-coeff=0.001 normalization=RMSNorm
    expert-model-parallel-size=8 pipeline-model-parallel-size=2 moe-token-dispatcher-type=alltoall
    moe-router-dtype=fp32 lr=1e-4 min-lr=1e-5 weight-decay=0.1 train-iters=1000 log-interval=1
"""
STEP = """\
# The data of source {n}.
NAME_{n}=${{NAME_{n}:-part-{n}}}
if [ -n "$NAME_{n}" ]; then
    DATA+=($(({n} % 4 + 1)) "${{ROOT}}/data/${{NAME_{n}}}")
fi
"""


def launch_script() -> str:
    start = ["#!/bin/bash", 'ROOT="$(cd "$(dirname "$0")" && pwd)"', "DATA=()"]
    flags = ["ARGS=(", "    --swiglu --disable-bias-linear --bf16 --moe-grouped-gemm"]
    for setting in SETTINGS.split():
        flag, value = setting.split("=")
        name = flag.upper().replace("-", "_")
        start.append(f"{name}=${{{name}:-{value}}}")
        flags.append(f'    --{flag} "${name}"')
    launch = "torchrun --nnodes 8 --nproc_per_node 8 pretrain_gpt.py \\"
    end = [*flags, ")", launch, '    "${ARGS[@]}" --data-path "${DATA[@]}" 2>&1 | tee log']
    steps = -(-(LINES - len(start) - len(end)) // STEP.count("\n"))
    return "\n".join([*start, *(STEP.format(n=n).rstrip() for n in range(steps)), *end, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        path, text = Path(folder, "train.sh"), launch_script()
        path.write_text(text)
        commands = {
            "flat file": Command([*VALIDATE, CONFIG]),
            f"script of {len(text.splitlines())} lines": Command([*VALIDATE, str(path)]),
        }
        flat, script = compare(commands, runs)
    print_ratio("script / flat file", script, flat)


if __name__ == "__main__":
    main()
