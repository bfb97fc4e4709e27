"""Layers against pipeline stages, and how the stages talk to each other."""

import itertools

from moeconf.config.subject import Subject
from moeconf.model.dtype import working_dtype
from moeconf.model.layers import COUNTED, EDGES, layer_split
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning
from moeconf.rules.edits import FIRST, LAST, LAYOUT, PP, VPP, dividing, layer_splits
from moeconf.rules.launch.examples import BF16, INTERLEAVED, PIPELINE


def _splits_evenly(c: Subject) -> bool:
    """Whether Megatron deals out the layers itself, the one way that its constructor leaves
    unchecked. A hybrid model's pattern may mark its own stages."""
    others = (*EDGES, *COUNTED, "is_hybrid_model")
    return c.pipeline_model_parallel_layout is None and not any(getattr(c, n) for n in others)


@launch_error(
    "PIP501",
    hint="Give the first and last stages fewer layers, write a layout, or pick another PP.",
    bad={**PIPELINE, "num_layers": 10},
    good={FIRST: 2, LAST: 2},
)
def layers_do_not_split_over_stages(c: Subject) -> Problems:
    """Unless told otherwise, Megatron gives every pipeline stage, and every virtual stage within
    it, the same number of layers. It finds out that it cannot while building the model."""
    stages = c.pipeline_model_parallel_size
    if stages == 1 or not _splits_evenly(c):
        return
    layers, chunks = c.num_layers, c.virtual_pipeline_model_parallel_size or 1
    if layers % stages:
        yield Problem(
            f"{layers} layers do not split evenly over {stages} pipeline stages",
            (PP, "num_layers"),
            fixes=itertools.chain(layer_splits(c), dividing(c, PP, layers)),
        )
    elif layers // stages % chunks:
        yield Problem(
            f"each stage holds {layers} / PP {stages} = {layers // stages} layers, "
            f"which do not split into {chunks} virtual stages",
            (VPP, PP, "num_layers"),
            "Pick a number of virtual stages that divides a stage's layers, or write a layout.",
            layer_splits(c),
        )


@launch_error(
    "PIP502",
    hint="Unset virtual_pipeline_model_parallel_size, or raise pipeline_model_parallel_size.",
    bad={VPP: 2},
    fix={VPP: None},
    scope="parallel",
)
def virtual_stages_without_a_pipeline(c: Subject) -> Problems:
    """Process-group set-up refuses virtual stages, even a single one, where PP is 1."""
    chunks = c.virtual_pipeline_model_parallel_size
    if chunks is None or c.pipeline_model_parallel_size > 1:
        return
    if c.given.virtual_pipeline_model_parallel_size is not None:
        yield Problem(f"{VPP} is {chunks}, but PP is 1", (VPP, PP))
    else:
        yield Problem(
            f"the layout has {chunks} stages, but PP is 1, which makes them virtual stages",
            (LAYOUT, PP),
            f"Remove {LAYOUT}, or raise {PP}.",
            [{LAYOUT: None}],
        )


@launch_warning(
    "PIP503",
    hint="Unset the sizes of the first and last stages.",
    bad={FIRST: 2, LAST: 2},
    fix={FIRST: None, LAST: None},
)
def edge_stages_shrink_the_model(c: Subject) -> Problems:
    """A single stage is both the first and the last. Megatron gives it the last stage's layers
    and builds no others."""
    last = c.num_layers_in_last_pipeline_stage
    if not last or not c.num_layers_in_first_pipeline_stage:
        return
    if c.pipeline_model_parallel_size == 1 and last < c.num_layers:
        message = f"with PP 1, a model of {last} layers is trained in place of {c.num_layers}"
        yield Problem(message, (LAST, FIRST, PP))


@launch_error(
    "PIP504",
    hint="Leave layers for the middle stages.",
    bad={**PIPELINE, FIRST: 6, LAST: 6},
    good={FIRST: 2, LAST: 2},
)
def edge_stages_exceed_the_model(c: Subject) -> Problems:
    """The constructor checks that the remaining layers divide evenly, but not that any remain.
    With a negative number of them, several stages claim the same layers."""
    if c.num_layers_in_first_pipeline_stage or c.num_layers_in_last_pipeline_stage:
        edges, _, left_over, middle = layer_split(c)
        if left_over < 0 < middle and left_over % middle == 0:
            asked = sum(edges.values())
            message = f"the edge stages ask for {asked} of the model's {c.num_layers} layers"
            yield Problem(message, (FIRST, LAST, "num_layers"), fixes=layer_splits(c))


@launch_error(
    "PIP505",
    hint="Set the size of only one of the two stages; the other takes the rest.",
    bad={**INTERLEAVED, PP: 2, FIRST: 6, LAST: 2},
    fix={FIRST: None},
    topic="feature",
)
def interleaving_needs_a_middle_stage(c: Subject) -> Problems:
    """With virtual stages, a layer's place is found by dividing by the number of stages whose size
    was not given. With two stages and both sizes, that is a division by zero."""
    both = c.num_layers_in_first_pipeline_stage and c.num_layers_in_last_pipeline_stage
    if both and c.pipeline_model_parallel_size == 2 and c.virtual_pipeline_model_parallel_size:
        yield "virtual stages cannot be used with PP 2 when both stages' sizes are given"


@launch_error(
    "PIP506",
    hint="Set overlap_p2p_comm: false, or use virtual stages with batch_p2p_comm: false.",
    bad={**PIPELINE, "overlap_p2p_comm": True, "batch_p2p_comm": False},
    fix={"overlap_p2p_comm": False},
    scope="parallel",
    topic="feature",
)
def sends_cannot_overlap(c: Subject) -> Problems:
    """Only the interleaved schedule overlaps sends with computation, and only if they are not
    batched, which by default they are. Either schedule raises on its first step."""
    if not c.overlap_p2p_comm or c.pipeline_model_parallel_size == 1:
        return
    if c.virtual_pipeline_model_parallel_size is None:
        yield Problem(
            "overlap_p2p_comm is on, but there are no virtual stages",
            ("overlap_p2p_comm", VPP),
            fixes=[{"overlap_p2p_comm": False, "overlap_p2p_comm_warmup_flush": False}]
            * c.overlap_p2p_comm_warmup_flush,
        )
    elif c.batch_p2p_comm and not c.overlap_p2p_comm_warmup_flush:  # or the constructor objects
        yield Problem(
            "overlap_p2p_comm is on, but so is batch_p2p_comm",
            ("overlap_p2p_comm", "batch_p2p_comm"),
            "Set batch_p2p_comm: false.",
            [{"batch_p2p_comm": False}],
        )


@launch_warning(
    "PIP507",
    hint="Set pipeline_dtype to the type that the model computes in.",
    bad={**PIPELINE, **BF16, "pipeline_dtype": "float32"},
    good={"pipeline_dtype": "bfloat16"},
)
def stages_misread_each_other(c: Subject) -> Problems:
    """A stage sends its output as it is, and the next receives it into a buffer of pipeline_dtype.
    Nothing converts between the two, so the job hangs or trains on misread bits."""
    if c.pipeline_model_parallel_size == 1 or c.bf16 == c.fp16 or c.fp32_residual_connection:
        return
    flag, sent = "bf16" if c.bf16 else "fp16", working_dtype(c)
    if c.pipeline_dtype not in (None, sent):
        yield Problem(
            f"stages send {sent}, but pipeline_dtype is {c.pipeline_dtype}",
            ("pipeline_dtype", flag),
            fixes=[{"pipeline_dtype": sent}],
        )
