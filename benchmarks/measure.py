"""Timing on a GPU, and printing the results."""

import argparse
import statistics
import sys
from collections.abc import Callable, Collection, Iterable, Mapping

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
            times[name].append(sum(us for _, us in _profiled(step, repeats)) / repeats / 1e3)
    return {name: statistics.median(each) for name, each in times.items()}


def kernel_times(step: Step, repeats: int = 10) -> list[tuple[str, float]]:
    """Each kernel that a step launches, in order, with its median microseconds."""
    kernels = _profiled(step, repeats)
    count = len(kernels) // repeats
    return [
        (kernels[index][0], statistics.median(us for _, us in kernels[index::count]))
        for index in range(count)
    ]


def _profiled(step: Step, repeats: int) -> list[tuple[str, float]]:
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
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.device_time) for event in events]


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
