"""What keeps `build_moe_layer` from building. These concern moeconf's layer, not Megatron."""

import math
from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.grids import expert_sizes_for
from moeconf.model.support import refusals
from moeconf.rules.declare import STOPS_THE_LAYER, Problem, Problems, launch_error, reported
from moeconf.rules.edits import EP, ETP
from moeconf.rules.launch.examples import FP8, MOE


class Processes(NamedTuple):
    """The ranks at hand: the whole world's, and those of the groups that the caller passed."""

    world: int = 1
    ep: int | None = None
    etp: int | None = None


@launch_error(
    "LAY001",
    hint="Turn the setting off to build the layer without it.",
    bad={**MOE, **FP8},
    good={"fp8": None},
    scope="layer",
    tags=(STOPS_THE_LAYER,),
)
def not_built(c: Subject) -> Problems:
    """A setting that changes the layer's mathematics is never ignored. One that moeconf's layer
    does not implement stops the build."""
    for message, fields, edit in refusals(c, c.env):
        yield Problem(message, fields, fixes=[edit])


@launch_error(
    "LAY002",
    hint="Start a multiple of that many processes, or lower the two sizes.",
    bad={**MOE, EP: 2},
    good={EP: 1},
    scope="layer",
    tags=(STOPS_THE_LAYER,),
    topic="sizes",
)
def ranks_do_not_fit(c: Subject) -> Problems:
    """One copy of the layer's experts spreads over expert_model_parallel_size times
    expert_tensor_parallel_size processes, and each of them holds an equal share."""
    processes: Processes = c.views["layer"]
    sizes = {EP: c.expert_model_parallel_size, ETP: c.expert_tensor_parallel_size}
    fixes = [expert_sizes_for(c, processes.world)]
    for name, shared in (EP, "num_moe_experts"), (ETP, "moe_ffn_hidden_size"):
        if (total := getattr(c, shared)) % sizes[name]:
            message = f"{name} is {sizes[name]}, which does not divide {shared} ({total})"
            yield Problem(message, (name, shared), fixes=fixes)
    if processes.ep or processes.etp:
        for name, group, ranks in (EP, "ep_group", processes.ep), (ETP, "etp_group", processes.etp):
            if (ranks or 1) != sizes[name]:
                found = f"has {ranks} ranks" if ranks else "was not given"
                hint = f"Pass an {group} of {sizes[name]} ranks, or change {name}."
                yield Problem(f"{name} is {sizes[name]}, but {group} {found}", (name,), hint)
    elif processes.world % (needed := math.prod(sizes.values())):
        message = (
            f"{EP} {sizes[EP]} and {ETP} {sizes[ETP]} need a multiple of {needed} processes, "
            f"but the world size is {processes.world}"
        )
        yield Problem(message, (EP, ETP), fixes=fixes)


NO_SUCH_LAYER = reported(
    "LAY003",
    "no_such_layer",
    "Only a layer that has experts can be built: the config needs num_moe_experts, and "
    "moe_layer_freq must mark that layer.",
    "Set num_moe_experts, and pick a layer that moe_layer_freq marks with 1.",
    origin="launch",
)
SETTLED_FOR_TORCH = reported(
    "LAY004",
    "settled_for_torch",
    "With moe_backend: auto, a layer on a GPU that cannot use the Triton kernels runs its experts "
    "one at a time.",
    "Set moe_grouped_gemm: true and install Triton, or ask for moe_backend: torch.",
    origin="launch",
    severity="warning",
)
