"""Rules about a global batch that grows as the run goes on."""

import re

from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages
from moeconf.rules.command_line.startup import fault, startup_rule

_STEP = re.compile(r"(\d{1,15}(?:\.\d*)?)([KMBT]?):(\d{1,15}(?:\.\d*)?)([KMBT]?)")
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_EXAMPLE = "--train-samples 100000"


@startup_rule(
    "BAT505",
    "Make the first batch and the increment multiples of --micro-batch-size x DP.",
    f"{_EXAMPLE} --global-batch-size 64 --rampup-batch-size 4 4 1000",
    until="0.17",
    gpus=8,
)
def ramp_does_not_split(a: Arguments) -> Messages:
    """Every batch of a ramp must make whole micro-batches on each data-parallel rank, and the
    increments must add up to the global batch. A run that resumes may be past the ramp."""
    ramp = [int(word) for word in map(str, a.rampup_batch_size or ()) if word.isdecimal()]
    if len(ramp) != 3 or not a.micro_batch_size or not a.global_batch_size:
        return
    first, increment, _ = ramp
    growth = a.global_batch_size - first
    if not (first and increment) or growth <= 0 or growth % increment:
        steps = f"steps of {increment} from {first}"
        yield fault(a, f"--rampup-batch-size: {steps} do not lead up to {a.global_batch_size}")
    elif not a.decrease_batch_size_if_needed:
        yield from _first_that_does_not_split(a, "--rampup-batch-size", [first, first + increment])


@startup_rule(
    "BAT506",
    "Make each batch of the schedule a multiple of --micro-batch-size x DP.",
    f"{_EXAMPLE} --step-batch-size-schedule 0:4,1B:64",
    gpus=8,
)
def scheduled_batch_does_not_split(a: Arguments) -> Messages:
    """Every batch of a schedule must make whole micro-batches on each data-parallel rank. Megatron
    checks each as it gets there, so a run that resumes may be past it."""
    entries = (a.step_batch_size_schedule or "").upper().replace(",", " ").split()
    steps = [
        (float(step[1]) * _UNITS[step[2]], int(float(step[3]) * _UNITS[step[4]]))
        for step in map(_STEP.fullmatch, entries)
        if step
    ]
    if steps and a.micro_batch_size:
        sizes = [size for _, size in sorted(steps)]
        yield from _first_that_does_not_split(a, "--step-batch-size-schedule", sizes)


def _first_that_does_not_split(a: Arguments, flag: str, sizes: list[int]) -> Messages:
    ranks = a.batch_ranks
    unit = a.micro_batch_size * ranks
    if (size := next((size for size in sizes if size % unit), None)) is None:
        return
    which = "starts with" if size == sizes[0] else "goes through"
    divisor = f"micro-batch {a.micro_batch_size} x DP {ranks} = {unit}"
    problem = fault(a, f"{flag} {which} a batch of {size}, which is no multiple of {divisor}")
    may_be_past_it = size != sizes[-1] or flag == "--rampup-batch-size"
    yield problem._replace(severity="warning") if may_be_past_it and _may_resume(a) else problem


def _may_resume(a: Arguments) -> bool:
    return "load" in a.written and not a.finetune
