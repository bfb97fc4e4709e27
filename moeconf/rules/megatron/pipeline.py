"""Pipeline schedules and the dealing of layers to stages."""

import itertools
from collections.abc import Iterator

from moeconf.config.derive.parallelism import layout_of
from moeconf.config.layout import LETTERS, LayoutError, parse_layout
from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.dtype import working_dtype
from moeconf.model.layers import COUNTED, EDGES, layer_split
from moeconf.rules.declare import (
    Problem,
    Problems,
    launch_warning,
    megatron_error,
    schema_error,
)
from moeconf.rules.edits import LAYOUT, PP, VPP, dividing, layer_splits
from moeconf.rules.megatron.examples import (
    PP2,
)
from moeconf.rules.megatron.findings import (
    needs,
    turned_on,
)

_DEFERRED = PP2 | {"defer_embedding_wgrad_compute": True}


@megatron_error(
    "PIP001",
    hint="Set pipeline_dtype to the type of the activations, such as bfloat16.",
    bad={"pipeline_model_parallel_size": 2},
    good={"pipeline_dtype": "float32"},
    scope="parallel",
    topic="feature",
)
def pipeline_needs_a_dtype(c: Subject) -> Problems:
    """A stage allocates the buffer for incoming activations before it sees them, so it must be told
    their type."""
    if c.pipeline_model_parallel_size > 1 and c.pipeline_dtype is None:
        message = (
            f"pipeline_model_parallel_size is {c.pipeline_model_parallel_size}, but "
            "pipeline_dtype is not set"
        )
        yield Problem(message, fixes=_activation_dtype(c))


def _activation_dtype(c: Subject) -> Iterator[Edit]:
    yield {"pipeline_dtype": working_dtype(c)}


@megatron_error(
    "PIP002",
    hint="Set defer_embedding_wgrad_compute: false, or use several pipeline stages.",
    bad={"defer_embedding_wgrad_compute": True, "gradient_accumulation_fusion": True},
    fix={"defer_embedding_wgrad_compute": False},
    scope="parallel",
    topic="feature",
)
def deferral_needs_a_pipeline(c: Subject) -> Problems:
    """The embedding's gradient is put off until the pipeline drains, and one stage alone never
    drains."""
    if c.defer_embedding_wgrad_compute and c.pipeline_model_parallel_size == 1:
        yield "defer_embedding_wgrad_compute is on, but pipeline_model_parallel_size is 1"


@megatron_error(
    "PIP003",
    hint="Set gradient_accumulation_fusion: true.",
    bad=_DEFERRED,
    good={"gradient_accumulation_fusion": True},
    scope="parallel",
    topic="feature",
)
def deferral_needs_fused_accumulation(c: Subject) -> Problems:
    """A deferred gradient is computed outside autograd, so it must be added straight into the
    gradient buffer."""
    if c.defer_embedding_wgrad_compute:
        yield from needs(c, "defer_embedding_wgrad_compute", gradient_accumulation_fusion=True)


@megatron_error(
    "PIP004",
    hint="Set overlap_p2p_comm: true and batch_p2p_comm: false, or turn the warm-up overlap off.",
    bad=PP2 | {"virtual_pipeline_model_parallel_size": 2, "overlap_p2p_comm_warmup_flush": True},
    good={"overlap_p2p_comm": True, "batch_p2p_comm": False},
    scope="parallel",
    topic="feature",
)
def warmup_overlap_needs_overlap(c: Subject) -> Problems:
    """Overlap while the pipeline fills and drains builds on overlap in between, which waits for
    transfers one by one."""
    if c.overlap_p2p_comm_warmup_flush:
        yield from needs(
            c, "overlap_p2p_comm_warmup_flush", overlap_p2p_comm=True, batch_p2p_comm=False
        )


@megatron_error(
    "PIP005",
    hint="Keep one of the three.",
    bad=PP2 | {"num_layers_in_first_pipeline_stage": 3, "account_for_loss_in_pipeline_split": True},
    good={"account_for_loss_in_pipeline_split": False},
    spoils=(LAYOUT, *EDGES, *COUNTED),
    topic="feature",
)
def one_way_to_split_layers(c: Subject) -> Problems:
    """A layout, sizes for the first and last stage, and counting the embedding or loss as a layer
    are three answers to the same question."""
    layout = [] if c.pipeline_model_parallel_layout is None else [LAYOUT]
    ways = list(filter(None, (layout, turned_on(c, *EDGES), turned_on(c, *COUNTED))))
    if len(ways) > 1:
        names = [name for way in ways for name in way]
        unset = {name: False if name in COUNTED else None for name in names}
        yield Problem(
            f"layers are split in {len(ways)} ways at once, by {', '.join(names)}",
            tuple(names),
            fixes=({name: unset[name] for name in names if name not in kept} for kept in ways),
        )


@schema_error(
    "PIP006",
    hint="Write a layout such as Et*3|(tt|)*29,m|L, or a list of lists of embedding, decoder, mtp "
    "and loss.",
    bad=PP2 | {LAYOUT: "Ed*4|d*4L"},
    good={LAYOUT: "Et*4|t*4L"},
    spoils=(LAYOUT,),
)
def layout_is_readable(c: Subject) -> Problems:
    """A layout is written with E (embedding), t (decoder), m (MTP) and L (loss); | starts a stage,
    *n repeats a letter or a group in parentheses, and commas are ignored."""
    if c.pipeline_model_parallel_layout is not None:
        try:
            parse_layout(c.pipeline_model_parallel_layout)
        except LayoutError as error:
            yield f"{LAYOUT} cannot be read: {error}"


@megatron_error(
    "PIP007",
    hint="Make the number of stages a multiple of pipeline_model_parallel_size.",
    bad=PP2 | {LAYOUT: "Ettt|ttt|ttL"},
    good={"pipeline_model_parallel_size": 3},
    spoils=(LAYOUT,),
)
def stages_divide_over_ranks(c: Subject) -> Problems:
    """A layout's stages are dealt round the pipeline ranks, and every rank must get equally
    many."""
    if layout := layout_of(c):
        stages, pp = len(layout.stages), c.pipeline_model_parallel_size
        if stages % pp:
            yield Problem(
                f"the layout has {stages} stages, which do not divide over "
                f"pipeline_model_parallel_size={pp}",
                fixes=itertools.chain(layer_splits(c), dividing(c, PP, stages)),
            )


@megatron_error(
    "PIP008",
    hint="Leave virtual_pipeline_model_parallel_size unset; it is worked out from the layout.",
    bad=PP2 | {LAYOUT: "Et*4|t*4L", "virtual_pipeline_model_parallel_size": 2},
    fix={"virtual_pipeline_model_parallel_size": None},
    spoils=("virtual_pipeline_model_parallel_size",),
)
def layout_agrees_with_virtual_size(c: Subject) -> Problems:
    """A layout fixes the number of virtual stages on each rank."""
    if (layout := layout_of(c)) and (vpp := c.virtual_pipeline_model_parallel_size):
        stages, pp = len(layout.stages), c.pipeline_model_parallel_size
        if stages != vpp * pp:
            yield (
                f"virtual_pipeline_model_parallel_size is {vpp}, but the layout puts "
                f"{stages // pp} on each of {pp} ranks"
            )


@megatron_error(
    "PIP009",
    hint="Begin the layout with E and end it with L, and use neither elsewhere.",
    bad=PP2 | {LAYOUT: "t*4|t*4L"},
    good={LAYOUT: "Et*4|t*4L"},
)
def layout_runs_from_embedding_to_loss(c: Subject) -> Problems:
    """Tokens enter through one embedding and leave through one loss."""
    if layout := layout_of(c):
        layers = layout.layers
        for name, end, letter in (
            ("embedding", "first", layers[:1]),
            ("loss", "last", layers[-1:]),
        ):
            if (count := layers.count(LETTERS[name])) != 1:
                yield f"the layout holds the {name} {count} times"
            elif letter != LETTERS[name]:
                yield f"the {name} is not the layout's {end} layer"


@megatron_error(
    "PIP010",
    hint="Write one t for each of num_layers, and one m for each of mtp_num_layers.",
    bad=PP2 | {LAYOUT: "Et*4|t*3L"},
    good={LAYOUT: "Et*4|t*4L"},
    spoils=(LAYOUT,),
)
def layout_holds_every_layer(c: Subject) -> Problems:
    """A layout places the model's decoder and MTP layers; it does not set their numbers."""
    if layout := layout_of(c):
        for kind, name in (("decoder", "num_layers"), ("mtp", "mtp_num_layers")):
            count, wanted = layout.layers.count(LETTERS[kind]), getattr(c, name)
            if count != (wanted or 0):
                yield Problem(
                    f"the layout has {count} {kind} layers, but {name} is {show(wanted)}",
                    (LAYOUT, name),
                    fixes=layer_splits(c),
                )


@megatron_error(
    "PIP011",
    hint="Put all the m's after the last t, in a single one of the last "
    "pipeline_model_parallel_size stages.",
    bad=PP2 | {LAYOUT: "Et*8m|mL", "mtp_num_layers": 2},
    good={LAYOUT: "Et*8|mmL"},
    topic="feature",
)
def mtp_layers_stay_together_at_the_end(c: Subject) -> Problems:
    """MTP layers run on the decoder's output as one block, which Megatron builds only in a rank's
    last virtual stage."""
    if (layout := layout_of(c)) and "m" in layout.layers and c.mtp_num_layers:
        holders = [index for index, stage in enumerate(layout.stages) if "m" in stage]
        if "t" in layout.layers.partition("m")[2]:
            yield "the layout has a decoder layer after an MTP layer"
        elif len(holders) > 1:
            yield f"the layout spreads the MTP layers over {len(holders)} stages"
        elif holders[0] < len(layout.stages) - c.pipeline_model_parallel_size:
            yield (
                f"the MTP layers are in stage {holders[0] + 1} of {len(layout.stages)}, which "
                "is not the last of its rank"
            )


@megatron_error(
    "PIP012",
    hint="Size the first and last stage so that the other layers divide over the other stages.",
    bad=PP2 | {"pipeline_model_parallel_size": 4, "num_layers_in_first_pipeline_stage": 1},
    good={"num_layers_in_first_pipeline_stage": 2},
    spoils=EDGES,
)
def middle_stages_share_the_rest(c: Subject) -> Problems:
    """The layers that the first and last stage leave are dealt evenly to the stages between
    them."""
    if turned_on(c, *EDGES):
        edges, _, layers, stages = layer_split(c)
        if bool(layers) != bool(stages) or (stages and layers % stages):
            sizes = " and ".join(f"{name}={size}" for name, size in edges.items())
            yield Problem(
                f"with {sizes}, {layers} of {c.num_layers} layers are left for {stages} of "
                f"{c.pipeline_model_parallel_size} stages",
                (*edges, "num_layers", "pipeline_model_parallel_size"),
                fixes=layer_splits(c),
            )


@megatron_error(
    "PIP013",
    hint="Make each rank's number of layers a multiple of virtual_pipeline_model_parallel_size.",
    bad=PP2 | {"num_layers_in_first_pipeline_stage": 3, "virtual_pipeline_model_parallel_size": 2},
    good={"num_layers_in_first_pipeline_stage": 2},
    spoils=EDGES,
)
def uneven_stages_divide_into_virtual_ones(c: Subject) -> Problems:
    """Every rank cuts its layers into the same number of equal virtual stages."""
    if turned_on(c, *EDGES) and (vpp := c.virtual_pipeline_model_parallel_size):
        edges, _, layers, stages = layer_split(c)
        counts = edges | ({"each other stage": layers // stages} if stages else {})
        if uneven := [f"{count} ({place})" for place, count in counts.items() if count % vpp]:
            yield Problem(
                f"virtual_pipeline_model_parallel_size={vpp} does not divide the layer counts "
                f"{', '.join(uneven)}",
                (VPP, *edges, "num_layers", PP),
                fixes=layer_splits(c),
            )


@megatron_error(
    "PIP014",
    hint="Count the other of the two as well, or neither, or change the number of stages.",
    bad=PP2 | {"account_for_loss_in_pipeline_split": True},
    good={"account_for_embedding_in_pipeline_split": True},
    spoils=COUNTED,
)
def counted_layers_divide_over_stages(c: Subject) -> Problems:
    """Counted as layers, the embedding and the loss must bring the total to a multiple of the
    stages, virtual ones included."""
    if turned_on(c, *COUNTED):
        _, counted, total, pp = layer_split(c)
        vpp = c.virtual_pipeline_model_parallel_size
        if total % (pp * (vpp or 1)):
            stages = f"{pp} x {vpp} virtual" if vpp else pp
            yield Problem(
                f"{c.num_layers} layers and {len(counted)} more for {' and '.join(counted)} "
                f"do not divide over {stages} stages",
                (*counted, "num_layers", PP, VPP),
                fixes=layer_splits(c),
            )


@launch_warning(
    "PIP015",
    hint="Set pipeline_dtype: float32, or fp32_residual_connection: false.",
    bad=PP2 | {"fp32_residual_connection": True},
    fix={"pipeline_dtype": "float32"},
    since="0.17",
)
def pipeline_dtype_is_overridden(c: Subject) -> Problems:
    """Stages exchange the residual stream, so when that is float32 Megatron replaces any other
    pipeline_dtype and only logs it."""
    if c.fp32_residual_connection and c.given.pipeline_dtype not in (None, "float32"):
        yield (
            f"fp32_residual_connection replaces pipeline_dtype={c.given.pipeline_dtype} "
            "with float32"
        )
