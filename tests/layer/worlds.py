"""Process groups on the loopback interface."""

import contextlib
import datetime
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing import start_processes

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@contextlib.contextmanager
def local_world(folder, rank=0, size=1, backend="gloo"):
    with mock.patch.dict(os.environ, LOOPBACK):
        store = dist.FileStore(os.path.join(folder, "store"), size)
        patience = datetime.timedelta(seconds=90)  # a hang becomes a failure
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
        try:
            yield
        finally:
            dist.destroy_process_group()


def run_in_world(size, scenarios, folder):
    """Run every scenario on each of `size` new processes. Return the tracebacks, by scenario."""
    # Ranks fork from one fresh process, so that torch is imported once.
    multiprocessing.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.checkpoint", "peft"]
    )
    start_processes(_rank, (size, scenarios, str(folder)), size, start_method="forkserver")
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    return {name: "".join(report[name] for report in reports) for name in scenarios}


def _rank(rank, size, scenarios, folder):
    torch.set_num_threads(1)
    os.chdir(folder)
    report = dict.fromkeys(scenarios, "")
    with local_world(folder, rank, size):
        for name, scenario in scenarios.items():
            try:
                scenario()
            except Exception:
                report[name] = f"on rank {rank}: {traceback.format_exc()}"
    Path(f"{rank}.json").write_text(json.dumps(report))
