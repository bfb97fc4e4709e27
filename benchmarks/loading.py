"""The memory that `from_pretrained` takes while it packs a sharded checkpoint.

python -m benchmarks.loading [--layers N] [--shard SIZE] [--device DEVICE] [--tiny]

It saves the first layers of Qwen3-30B-A3B, with random weights, in a temporary folder. Each load
has a process of its own. The host's peak is the growth of that process's resident memory, which
counts the pages of mapped files.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoModelForCausalLM

from benchmarks import measure
from benchmarks.models import TINY, make_config
from moeconf_kernels import FrozenExpertsConfig, pack_experts
from moeconf_kernels.packed import FORMATS

GIB = 2**30


def save(folder: Path, args: argparse.Namespace) -> None:
    sizes = TINY if args.tiny else {}
    config = make_config("qwen3-30b-a3b", **sizes, num_hidden_layers=args.layers)
    transformers.logging.disable_progress_bar()
    with torch.device(args.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size=args.shard)


def load(folder: Path, format: Any, device: str) -> list[object]:
    """A row of the table."""
    transformers.logging.disable_progress_bar()
    config = FrozenExpertsConfig(format) if format else None
    # The code that a first use brings into memory does not grow with the model.
    pack_experts(torch.ones(1, 64, 64, device=device), format or "nf4")
    AutoModelForCausalLM.from_config(make_config("qwen3-30b-a3b", **TINY, num_hidden_layers=1))

    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(
        folder, device_map=device, quantization_config=config
    )
    seconds = time.perf_counter() - start
    for weight in model.parameters():  # a weight on the CPU may still lie unread in its file
        if type(weight) is torch.nn.Parameter:
            weight.detach().max()
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    gpu = torch.cuda.max_memory_reserved() if device != "cpu" else 0
    size = sum(weight.nbytes for weight in model.parameters())
    return [format or "bf16", size / GIB, host / GIB, gpu / GIB, f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--shard", default="1GB", metavar="SIZE")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--at-once", type=int, default=1, help="loads that run side by side")
    parser.add_argument("--tiny", action="store_true", help="shrink the model, for a dry run")
    args = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(args.at_once, spawn, max_tasks_per_child=1) as pool,
    ):
        pool.submit(save, folder := Path(name), args).result()
        shards = [file.stat().st_size / GIB for file in folder.glob("*.safetensors")]
        rows = [pool.submit(load, folder, format, args.device) for format in (None, *FORMATS)]
        title = (
            f"{'CPU' if args.device == 'cpu' else measure.hardware()}, transformers "
            f"{transformers.__version__}: {sum(shards):.2f} GiB in {len(shards)} shards of up to "
            f"{max(shards):.2f} GiB"
        )
        measure.print_header(title, "experts", "model GiB", "host's peak", "GPU's peak", "seconds")
        for row in rows:
            measure.print_row(row.result())


if __name__ == "__main__":
    main()
