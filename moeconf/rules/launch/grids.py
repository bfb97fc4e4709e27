"""The parallel sizes against the number of GPUs."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Edit
from moeconf.model.grids import Axis, Grid, dense_grid, expert_grid, fewest_gpus, sample_shards
from moeconf.model.layers import has_experts
from moeconf.rules.declare import Problem, Problems, launch_error
from moeconf.rules.edits import CP, EP, ETP, PP, TP, dividing, in_turn, resized
from moeconf.rules.launch.examples import MOE, TENSOR_PARALLEL


def tensor_parallel_of_experts(c: Subject) -> tuple[str, tuple[str, ...]]:
    """How to name the experts' TP in a message, and the fields that set it."""
    size = c.expert_tensor_parallel_size
    if c.given.expert_tensor_parallel_size is None:
        return f"ETP {size} ({ETP} is unset, so it copies TP)", (ETP, TP)
    return f"ETP {size}", (ETP,)


def _known_part(c: Subject, grid_of: Callable[[Subject], Grid], fields: Mapping[str, str]) -> Grid:
    """The whole grid, or those of its sizes that are known if they alone do not tile the GPUs."""
    try:
        return grid_of(c)
    except Unknown:
        axes = []
        for label, field in fields.items():
            with contextlib.suppress(Unknown):
                axes.append(Axis(label, field, getattr(c, field)))
        known = Grid(tuple(axes))
        with contextlib.suppress(Unknown):
            if c.gpus % known.gpus_per_copy:
                return known
        raise


def _untiled(c: Subject, grid: Grid, shrink_first: tuple[str, ...]) -> Problem:
    gpus, block = c.gpus, grid.gpus_per_copy
    try:
        step = fewest_gpus(c)
    except Unknown:
        step = block
    relation = "more than" if block > gpus else "which does not divide"
    below = gpus - gpus % step
    counts = " or ".join(str(count) for count in (below, below + step) if count)
    fields = [axis.field for axis in grid.axes if axis.size > 1]
    product = f"{grid} = {block}" if len(grid.axes) > 1 else f"{grid.axes[0].label} is {block}"
    return Problem(
        f"{product}, {relation} the {gpus} GPUs",
        (*fields, "gpus"),
        f"Lower one of these sizes, run on {counts} GPUs, or let `moeconf plan` find a layout.",
        in_turn(*(_shrunk(c, field, block, gpus) for field in shrink_first if field in fields)),
    )


def _shrunk(c: Subject, field: str, block: int, gpus: int) -> Iterator[Edit]:
    others = block // getattr(c, field)
    yield from resized(c, field, lambda size: gpus % (others * size) == 0)


@launch_error(
    "MOE503",
    hint="Pick an expert_model_parallel_size that divides num_moe_experts.",
    bad={**MOE, "num_moe_experts": 12, EP: 8},
    good={EP: 4},
    topic="sizes",
)
def experts_do_not_split(c: Subject) -> Problems:
    """Every expert-parallel rank holds the same number of whole experts."""
    ranks, experts = c.expert_model_parallel_size, c.num_moe_experts or 0
    if experts % ranks and has_experts(c):
        message = f"{experts} experts do not split evenly over EP {ranks}"
        yield Problem(message, (EP, "num_moe_experts"), fixes=dividing(c, EP, experts))


@launch_error(
    "PAR501",
    hint="Make TP x CP x PP divide the number of GPUs.",
    bad={**TENSOR_PARALLEL, CP: 2},
    good={CP: 1},
    env={"gpus": 12},
    scope="parallel",
)
def dense_grid_does_not_tile(c: Subject) -> Problems:
    """One copy of the attention and dense layers takes TP x CP x PP GPUs, and the job must hold a
    whole number of copies. That number is DP."""
    grid = _known_part(c, dense_grid, {"TP": TP, "CP": CP, "PP": PP})
    if grid.gpus_per_copy > 1 and c.gpus % grid.gpus_per_copy:
        yield _untiled(c, grid, (CP, TP, PP))


@launch_error(
    "PAR502",
    hint="Make ETP x EP x PP divide the number of GPUs.",
    bad={**MOE, **TENSOR_PARALLEL, EP: 4},
    good={ETP: 1},
    env={"gpus": 8},
    scope="parallel",
)
def expert_grid_does_not_tile(c: Subject) -> Problems:
    """The same GPUs are arranged a second time for the experts, one copy of which takes
    ETP x EP x PP of them. Left unset, ETP is TP and not 1."""
    grid = _known_part(c, expert_grid, {"ETP": ETP, "EP": EP, "PP": PP})
    sizes = {axis.field: axis.size for axis in grid.axes}
    etp = sizes.get(ETP, 1)
    # Without sizes of its own this grid is part of the dense one, which has its own rule.
    shared = math.gcd(etp, c.tensor_model_parallel_size) if etp > 1 else 1
    if grid.gpus_per_copy == shared * sizes.get(PP, 1):
        return
    if c.gpus % grid.gpus_per_copy:
        problem = _untiled(c, grid, (ETP, EP, PP))
        if etp > 1 and c.given.expert_tensor_parallel_size is None:
            message = f"{problem.message}; {ETP} is unset, so it copies TP"
            problem = problem._replace(message=message, fields=(*problem.fields, TP))
        yield problem


@launch_error(
    "PAR503",
    hint="Multiply context_parallel_size by the sequence shards, as Megatron's command line does.",
    bad={"tensor_parallel_num_weight_shards": 2, "tensor_parallel_num_sequence_shards": 2},
    good={CP: 2},
    scope="parallel",
)
def sequence_shards_exceed_context_parallelism(c: Subject) -> Problems:
    """In a config object, CP includes the ranks that split a sequence while they share a weight,
    so process-group set-up needs it to be a multiple of their number."""
    shards = c.gtp_weight_remat_size // sample_shards(c)
    if c.context_parallel_size % shards:
        yield Problem(
            f"CP {c.context_parallel_size} is no multiple of the {shards} GTP sequence shards",
            (CP, "tensor_parallel_num_sequence_shards"),
            fixes=[{CP: c.context_parallel_size * shards}],
        )
