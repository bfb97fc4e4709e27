"""Timing on a GPU, and printing the results."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch
import triton
import triton.testing

Step = Callable[[], object]


def milliseconds(
    steps: Mapping[str, Step], rounds: int = 3, each_ms: int = 150
) -> dict[str, float]:
    """Medians. The steps take turns, so that a drifting clock speed meets them all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name] += triton.testing.do_bench(step, rep=each_ms, return_mode="all")
    return {name: statistics.median(each) for name, each in times.items()}


def wall_milliseconds(steps: Mapping[str, Step], rounds: int) -> dict[str, float]:
    """Medians for long steps, which take turns after each run. Two first rounds warm up."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 + rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def captured(step: Step) -> Step:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def kernel_milliseconds(
    steps: Mapping[str, Step], rounds: int = 3, repeats: int = 6
) -> dict[str, float]:
    """Medians of the time that a step's kernels take, without the gaps that the host leaves."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(sum(each.us for each in _profiled(step, repeats)) / repeats / 1e3)
    return {name: statistics.median(each) for name, each in times.items()}


def kernel_times(step: Step, repeats: int = 10) -> list[tuple[str, float]]:
    """Each kernel that a step launches, in order, with its median microseconds."""
    kernels = _profiled(step, repeats)
    count = len(kernels) // repeats
    return [
        (kernels[index].name, statistics.median(each.us for each in kernels[index::count]))
        for index in range(count)
    ]


class GpuLoad(NamedTuple):
    milliseconds: float
    """The time in which some kernel ran. Kernels that overlap on several streams count once."""
    launches: int
    kernels: frozenset[str]


def gpu_loads(steps: Mapping[str, Step], rounds: int = 3, repeats: int = 6) -> dict[str, GpuLoad]:
    """For one run of each step, from its median round."""
    loads: dict[str, list[GpuLoad]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            kernels = _profiled(step, repeats)
            busy = _busy_us(kernels) / repeats / 1e3
            names = frozenset(each.name for each in kernels)
            loads[name].append(GpuLoad(busy, len(kernels) // repeats, names))
    return {name: sorted(each)[rounds // 2] for name, each in loads.items()}


class _Kernel(NamedTuple):
    start_us: float
    us: float
    name: str


def _busy_us(kernels: list[_Kernel]) -> float:
    busy = busy_until = 0.0
    for start, us, _ in kernels:
        busy += max(0.0, start + us - max(start, busy_until))
        busy_until = max(busy_until, start + us)
    return busy


def _profiled(step: Step, repeats: int) -> list[_Kernel]:
    """In the order of their starts."""
    for _ in range(repeats):  # until the clock speed has settled
        step()
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(_Kernel(each.time_range.start, each.device_time, each.name) for each in events)


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def parse_parts(parser: argparse.ArgumentParser, parts: Collection[str]) -> argparse.Namespace:
    """The arguments, with the `parts` to run. It exits if there is no GPU, and else names it."""
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(hardware())
    args.parts = args.parts or list(parts)
    return args


def hardware() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(columns)
    print("|---" * len(columns) + "|")


def print_row(cells: Iterable[object]) -> None:
    shown = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(shown)} |", flush=True)
