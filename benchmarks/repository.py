"""Time `moeconf validate` on folders of 100 and 1,000 mixed files, as whole processes.

    python benchmarks/repository.py

Every file has sizes of its own, so that nothing can be answered from a cache. Time in proportion
to the files gives a ratio of 10, less the share of start-up.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SIZES = (100, 1000)
FILES_IN_A_FOLDER = 20

FLAT = """num_layers: {layers}
hidden_size: 2048
num_attention_heads: 32
vocab_size: 32000
seq_length: {length}
tensor_model_parallel_size: {tp}
"""
MEGATRON = """#!/bin/bash
# moeconf: --gpus 16
TP={tp}
MODEL=(--num-layers {layers} --hidden-size 2048 --num-attention-heads 32 --vocab-size 32000)
torchrun pretrain_gpt.py "${{MODEL[@]}}" --tensor-model-parallel-size $TP --bf16 \\
    --seq-length {length} --max-position-embeddings {length} --micro-batch-size 1 --lr 1e-4
"""
VERL = """python3 -m verl.trainer.main_ppo model_engine=megatron \\
    actor_rollout_ref.model.path=/models/base data.max_response_length={length} \\
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1 \\
    actor_rollout_ref.actor.megatron.tensor_model_parallel_size={tp} "$@"
"""
SWIFT = """NPROC_PER_NODE=8 megatron sft --model /models/base --max_length {length} \\
    --tensor_model_parallel_size {tp}
"""
NEMO = """policy:
  model_name: /models/base
  precision: bfloat16
  max_total_sequence_length: {length}
  megatron_cfg: {{enabled: true, tensor_model_parallel_size: {tp}}}
"""
KINDS = {
    "flat.yaml": FLAT,
    "megatron.sh": MEGATRON,
    "verl.sh": VERL,
    "swift.sh": SWIFT,
    "nemo.yaml": NEMO,
    "data.yaml": "name: corpus\nshards: {length}\n",
    "setup.sh": "pip install -e .\nmkdir -p logs/{length}\n",
}
PROJECT = 'device = "h100"\n[models]\n"/models/base" = "Qwen3-8B"\n'


def write_repository(folder: Path, files: int) -> None:
    folder.mkdir()
    (folder / "moeconf.toml").write_text(PROJECT)
    for number, (name, text) in zip(range(files), itertools.cycle(KINDS.items()), strict=False):
        path = folder / f"part{number // FILES_IN_A_FOLDER}" / f"{number}-{name}"
        path.parent.mkdir(exist_ok=True)
        tp = 2 if number % 5 else 3  # a fifth of the jobs have an error
        path.write_text(text.format(layers=8 + number % 16, length=1024 + 8 * number, tp=tp))


def measure(folder: Path) -> tuple[float, float, str]:
    """The wall time, the CPU time and the closing count."""
    start, before = time.perf_counter(), os.times()
    command = [sys.executable, "-m", "moeconf", "validate", str(folder)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    wall, after = time.perf_counter() - start, os.times()
    if result.stderr:
        sys.exit(result.stderr)
    cpu = sum(after[2:4]) - sum(before[2:4])
    return wall, cpu, result.stdout.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=3, help="by default 3")
    runs = max(parser.parse_args().runs, 1)
    with tempfile.TemporaryDirectory() as top:
        folders = [Path(top, str(size)) for size in SIZES]
        for folder, size in zip(folders, SIZES, strict=True):
            write_repository(folder, size)
        measure(folders[0])  # warms the caches
        rounds = [list(map(measure, folders)) for _ in range(runs)]
    print(f"Median of {runs} runs\n")
    print("| Files | Wall time (s) | CPU time (s) | Count |\n|--:|--:|--:|---|")
    for size, costs in zip(SIZES, zip(*rounds, strict=True), strict=True):
        walls, cpus, counts = zip(*costs, strict=True)
        wall, cpu = statistics.median(walls), statistics.median(cpus)
        print(f"| {size:,} | {wall:.2f} | {cpu:.2f} | {counts[0]} |")
    print()
    for index, clock in enumerate(("wall", "CPU")):
        ratio = statistics.median(large[index] / small[index] for small, large in rounds)
        print(f"{SIZES[1]:,} files / {SIZES[0]} files, {clock} time: {ratio:.1f}")


if __name__ == "__main__":
    main()
