"""The model's own memory against the GPU's."""

from moeconf.config.subject import Subject, Unknown
from moeconf.model.memory import GIB, footprints, fullest, keeps_full_adam
from moeconf.model.parameters import why_uncountable
from moeconf.rules.declare import Problem, Problems, launch_warning
from moeconf.rules.edits import EP, PP, TP
from moeconf.rules.launch.examples import BF16, MOE
from moeconf.rules.launch.experts import trains


@launch_warning(
    "MEM501",
    hint="Spread the model with more EP, PP or TP; `moeconf explain` shows the arithmetic.",
    bad={**MOE, **BF16, "hidden_size": 8192, "moe_ffn_hidden_size": 16384},
    good={EP: 8},
    env={"gpus": 8, "device": "h100"},
)
def model_does_not_fit(c: Subject) -> Problems:
    """Weights, gradients and Adam's state must fit before any activation does. The figure assumes
    the distributed optimizer. FSDP, optimizer offloading, narrower optimizer types and frozen
    weights lower it, and a job need not state them, so this is only a warning."""
    capacity = c.device.memory_gib
    if c.device.type == "cpu" or why_uncountable(c) or not (trains(c) and keeps_full_adam(c)):
        return
    if capacity is None:
        raise Unknown("device")
    floor = fullest(footprints(c, c.env.gpus))
    if floor.total > capacity * GIB:
        held = "weights, gradients and optimizer state" if c.env.gpus else "weights and gradients"
        yield Problem(
            f"{held} need at least {floor.total / GIB:,.1f} GiB of memory on each GPU of stage "
            f"{floor.stage}, but the {c.device.name} has {capacity} GiB",
            (EP, PP, TP, "device", "gpus"),
        )
    elif c.env.gpus is None:
        raise Unknown("gpus")
