"""Run a case and its one-rank twin in forked processes, and compare what the step changed."""

import datetime
import functools
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing import start_processes

from scripts.reproduce_bugs import step, weights
from scripts.reproduce_bugs.cpu import CpuAsCuda

_twins = {}


def measure(case):
    twin = case.on_one_rank()
    if repr(twin) not in _twins:
        (_twins[repr(twin)],) = _run(twin, {})
    expected = _twins[repr(twin)]
    ranks = _run(case, expected["updates"])
    error, size, name = max(worst for rank in ranks for worst in rank["errors"])
    return {
        "error": round(error, 3),
        "size": round(size, 3),
        "parameter": name,
        "norm": round(ranks[0]["norm"] / expected["norm"], 3),
    }


def _run(case, expected):
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (case, expected, Path(folder)), case.gpus, start_method="fork")
        return [torch.load(Path(folder, str(rank))) for rank in range(case.gpus)]


def _rank(rank, case, expected, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / "store"), case.gpus)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=case.gpus, timeout=patience)
    _share_process_groups()
    torch.cuda.is_available = lambda: True  # earlier, imports would look for a driver
    with CpuAsCuda():
        model = step.build_model(case)
        weights.set_weights(model, {name: each.shape for name, each in expected.items()})
        before = weights.of(model)
        norm, after = step.train(case, model)
    updates = {name: after[name] - before[name] for name in before}
    errors = [_error(name, update, expected[name]) for name, update in updates.items() if expected]
    torch.save({"updates": updates, "errors": errors, "norm": norm}, folder / str(rank))
    dist.barrier()


def _share_process_groups():
    """Megatron makes dozens of groups with the same ranks, and gloo runs threads for each."""
    make = functools.cache(dist.new_group)
    everyone = range(dist.get_world_size())
    dist.new_group = lambda ranks=None, **_: make(tuple(ranks or everyone))


def _error(name, update, whole):
    """The distance from the right update and the update's length, as shares of the right length."""
    right = weights.own_part(name, whole, update.shape)
    length = max(float(right.norm()), 1e-3)  # rounding leaves less than this where nothing changes
    return float((update - right).norm()) / length, float(update.norm()) / length, name
