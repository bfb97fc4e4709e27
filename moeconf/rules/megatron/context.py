"""Context parallelism and sequence packing."""

import math

from moeconf.config.derive.cuda_graphs import asked_impl
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
)
from moeconf.rules.edits import TP, resized
from moeconf.rules.megatron.examples import (
    FLEX,
    MOE,
    PACKING,
    TP2,
    Settings,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    SET,
    clash,
    needs,
    needs_packages,
)

_DYNAMIC: Settings = {
    "dynamic_context_parallel": True,
    "max_seqlen_per_dp_cp_rank": 4096,
    "calculate_per_token_loss": True,
}


@megatron_error(
    "CTX001",
    hint="Set linear_cp_layout: contiguous.",
    bad={"linear_cp_mode": "chunkwise"},
    good={"linear_cp_layout": "contiguous"},
)
def chunkwise_needs_contiguous_tokens(c: Subject) -> Problems:
    """Chunkwise context parallelism hands a recurrent state from rank to rank, so each must hold
    one unbroken run of tokens."""
    if c.linear_cp_mode == "chunkwise":
        yield from needs(c, "linear_cp_mode", linear_cp_layout="contiguous")


@megatron_error(
    "CTX002",
    hint="Set attention_cp_layout to contiguous for dsv4_hybrid, and to zigzag otherwise.",
    bad={"context_parallel_size": 2, "attention_cp_layout": "contiguous"},
    good={"attention_cp_layout": "zigzag"},
    since="0.20",
    until="0.20",
)
def attention_layout_suits_variant(c: Subject) -> Problems:
    """Under context parallelism, dsv4_hybrid attention is written for contiguous tokens and all
    other attention for zigzag."""
    if c.context_parallel_size > 1:
        if c.experimental_attention_variant == "dsv4_hybrid":
            yield from needs(
                c,
                "context_parallel_size",
                "experimental_attention_variant",
                attention_cp_layout="contiguous",
            )
        else:
            yield from needs(c, "context_parallel_size", attention_cp_layout="zigzag")


@megatron_error(
    "CTX013",
    hint="Set attention_cp_layout to contiguous for dsv4_hybrid, and to zigzag for other packed "
    "attention.",
    bad=PACKING | {"context_parallel_size": 2, "attention_cp_layout": "contiguous"},
    good={"attention_cp_layout": "zigzag"},
    since="0.21",
)
def contiguous_attention_is_unpacked(c: Subject) -> Problems:
    """Under context parallelism dsv4_hybrid attention needs contiguous tokens. Other attention can
    take them only from batches that no scheduler packs."""
    if c.experimental_attention_variant == "dsv4_hybrid":
        if c.context_parallel_size > 1:
            yield from needs(
                c,
                "context_parallel_size",
                "experimental_attention_variant",
                attention_cp_layout="contiguous",
            )
    elif c.dynamic_context_parallel:
        yield from needs(c, "dynamic_context_parallel", attention_cp_layout="zigzag")
    elif c.context_parallel_size > 1 and c.sequence_packing_scheduler is not None:
        yield from needs(
            c, "context_parallel_size", "sequence_packing_scheduler", attention_cp_layout="zigzag"
        )


@megatron_error(
    "CTX003",
    hint="Set linear_cp_layout: zigzag, or hybrid_context_parallel: false.",
    bad={"hybrid_context_parallel": True, "linear_cp_layout": "contiguous"},
    good={"hybrid_context_parallel": False},
)
def hybrid_cp_needs_zigzag(c: Subject) -> Problems:
    """Context parallelism that is resized for each sample exists only for the zigzag layout."""
    if c.hybrid_context_parallel:
        yield from needs(c, "hybrid_context_parallel", linear_cp_layout="zigzag")


@megatron_error(
    "CTX004",
    hint="Give linear_cp_layout and attention_cp_layout the same value.",
    bad=PACKING | {"context_parallel_size": 2, "linear_cp_layout": "contiguous"},
    good={"linear_cp_layout": "zigzag"},
    since="0.20",
    until="0.20",
)
def packing_needs_one_layout(c: Subject) -> Problems:
    """Packed sequences cannot be reshuffled between the layouts of linear and softmax attention."""
    if c.sequence_packing_scheduler is not None and _converts_layouts(c):
        yield Problem(
            f"sequence packing is on, but linear_cp_layout is {c.linear_cp_layout} and "
            f"attention_cp_layout is {c.attention_cp_layout}",
            fixes=[{"linear_cp_layout": c.attention_cp_layout}],
        )


@megatron_error(
    "CTX005",
    hint="Use an even tensor_model_parallel_size, or the same layout for both kinds of attention.",
    bad=TP2
    | {
        "hidden_size": 768,
        "num_attention_heads": 12,
        "tensor_model_parallel_size": 3,
        "context_parallel_size": 2,
        "linear_cp_layout": "contiguous",
    },
    good={"tensor_model_parallel_size": 2},
)
def layout_conversion_needs_even_tp(c: Subject) -> Problems:
    """Converting between layouts moves half of a rank's tokens, so under sequence parallelism the
    halves must fall on whole TP shards."""
    if _converts_layouts(c) and c.sequence_parallel:
        tp = c.tensor_model_parallel_size
        if tp > 1 and tp % 2:
            yield Problem(
                f"the two CP layouts differ, but tensor_model_parallel_size={tp} is odd",
                fixes=resized(c, TP, lambda size: size % 2 == 0),
            )


def _converts_layouts(c: Subject) -> bool:
    return c.context_parallel_size > 1 and c.linear_cp_layout != c.attention_cp_layout


@megatron_error(
    "CTX006",
    hint="Give one name for all layers, or a list of num_layers names.",
    bad={"context_parallel_size": 2, "cp_comm_type": ["p2p", "p2p"]},
    good={"cp_comm_type": "p2p"},
    spoils=("cp_comm_type",),
)
def one_cp_type_per_layer(c: Subject) -> Problems:
    """A list of context-parallel communication types is read layer by layer."""
    kinds = c.cp_comm_type
    if isinstance(kinds, list) and c.context_parallel_size > 1 and len(kinds) != c.num_layers:
        yield Problem(
            f"cp_comm_type has {len(kinds)} entries for {c.num_layers} layers",
            fixes=[{"cp_comm_type": kinds[0]}] if len(set(kinds)) == 1 else [],
        )


@megatron_error(
    "CTX007",
    hint="Set max_seqlen_per_dp_cp_rank, usually to the longest sequence divided by CP.",
    bad={"sequence_packing_scheduler": "dp_balanced"},
    good={"max_seqlen_per_dp_cp_rank": 4096},
    scope="parallel",
)
def packing_needs_a_budget(c: Subject) -> Problems:
    """Packing fills each rank up to a number of tokens, and padding stays within it."""
    if c.sequence_packing_scheduler is not None:
        yield from needs(c, "sequence_packing_scheduler", max_seqlen_per_dp_cp_rank=SET)
    elif c.pad_packed_seq_alignment is not None:
        yield from needs(c, "pad_packed_seq_alignment", max_seqlen_per_dp_cp_rank=SET)


@megatron_error(
    "CTX008",
    hint="Make max_seqlen_per_dp_cp_rank even and, with sequence parallelism, a multiple of TP.",
    bad=PACKING | {"pad_packed_seq_alignment": "max", "max_seqlen_per_dp_cp_rank": 4095},
    good={"max_seqlen_per_dp_cp_rank": 4096},
    scope="parallel",
    topic="sizes",
)
def padded_length_splits_evenly(c: Subject) -> Problems:
    """A batch padded to the whole token budget is cut in two for the zigzag layout, and TP ways by
    sequence parallelism."""
    if c.pad_packed_seq_alignment == "max" and (budget := c.max_seqlen_per_dp_cp_rank):
        step = math.lcm(2, c.tensor_model_parallel_size) if c.sequence_parallel else 2
        if budget % step:
            yield Problem(
                f"batches are padded to max_seqlen_per_dp_cp_rank={budget}, which is no "
                f"multiple of {step}",
                fixes=[{"max_seqlen_per_dp_cp_rank": budget + -budget % step}],
            )


@megatron_error(
    "CTX009",
    hint="Install Transformer Engine 2.9 or later, or turn packing off.",
    bad=PACKING,
    good={"sequence_packing_scheduler": None, "max_seqlen_per_dp_cp_rank": None},
    env=with_engine("2.8"),
)
def packing_needs_recent_engine(c: Subject) -> Problems:
    """Before Transformer Engine 2.9, training on packed sequences may not converge."""
    if c.sequence_packing_scheduler is not None:
        yield from needs_packages(
            c, "sequence_packing_scheduler", transformer_engine="2.9", packaging="0"
        )


@megatron_error(
    "CTX010",
    hint="Set moe_token_dispatcher_type: alltoall.",
    bad=MOE | {"variable_seq_lengths": True},
    good={"moe_token_dispatcher_type": "alltoall"},
)
def varying_lengths_exclude_allgather(c: Subject) -> Problems:
    """The allgather dispatcher assumes that every rank holds equally many tokens. Sequence packing
    turns variable lengths on."""
    if c.variable_seq_lengths and c.num_moe_experts is not None:
        cause = (
            "sequence_packing_scheduler" if c.sequence_packing_scheduler else "variable_seq_lengths"
        )
        yield from needs(
            c, cause, "num_moe_experts", moe_token_dispatcher_type=("alltoall", "flex")
        )


@megatron_error(
    "CTX014",
    hint="Set moe_token_dispatcher_type: alltoall, which a dense model never calls.",
    bad={"variable_seq_lengths": True},
    good={"moe_token_dispatcher_type": "alltoall"},
    until="0.19",
)
def varying_lengths_exclude_allgather_in_dense_models(c: Subject) -> Problems:
    """The allgather dispatcher, which is the default, is refused with variable lengths even in a
    model that has no experts."""
    if c.variable_seq_lengths and c.num_moe_experts is None:
        yield from needs(c, "variable_seq_lengths", moe_token_dispatcher_type=("alltoall", "flex"))


@megatron_error(
    "CTX011",
    hint="Set moe_hybridep_pad_uneven_dispatch_inputs: true.",
    bad=FLEX | PACKING | {"moe_flex_dispatcher_backend": "hybridep"},
    good={"moe_hybridep_pad_uneven_dispatch_inputs": True},
)
def packing_pads_hybridep(c: Subject) -> Problems:
    """Packing gives ranks different numbers of tokens, while HybridEP expects equal ones unless
    told to pad."""
    if (
        _packs_with_flex(c)
        and c.moe_flex_dispatcher_backend == "hybridep"
        and c.moe_megakernel_backend is None
    ):
        yield from needs(
            c,
            "sequence_packing_scheduler",
            "moe_flex_dispatcher_backend",
            moe_hybridep_pad_uneven_dispatch_inputs=True,
        )


def _packs_with_flex(c: Subject) -> bool:
    return (
        c.sequence_packing_scheduler is not None
        and c.num_moe_experts is not None
        and c.moe_token_dispatcher_type == "flex"
    )


@megatron_error(
    "CTX015",
    hint="Leave sequence_packing_scheduler unset; dynamic_context_parallel picks its own.",
    bad=_DYNAMIC | PACKING,
    fix={"sequence_packing_scheduler": None},
    scope="parallel",
    since="0.21",
)
def dynamic_cp_has_its_own_scheduler(c: Subject) -> Problems:
    """One scheduler both packs sequences and sizes their context-parallel groups, so neither half
    works alone."""
    if c.dynamic_context_parallel:
        yield from needs(
            c, "dynamic_context_parallel", sequence_packing_scheduler="default_dynamic_cp"
        )
    elif c.sequence_packing_scheduler == "default_dynamic_cp":
        yield from needs(c, "sequence_packing_scheduler", dynamic_context_parallel=True)


@megatron_error(
    "CTX016",
    hint="Turn off one of the two.",
    bad=_DYNAMIC | {"deterministic_mode": True},
    good={"deterministic_mode": False},
    scope="parallel",
    since="0.21",
)
def dynamic_cp_is_not_deterministic(c: Subject) -> Problems:
    """Megatron does not promise the same bits when groups are resized from batch to batch."""
    if c.dynamic_context_parallel and c.deterministic_mode:
        yield clash(c, "deterministic_mode", "dynamic_context_parallel")


@megatron_error(
    "CTX017",
    hint="Give the fields named the values shown.",
    bad=_DYNAMIC | {"calculate_per_token_loss": False},
    good={"calculate_per_token_loss": True},
    since="0.21",
)
def dynamic_cp_varies_the_tokens(c: Subject) -> Problems:
    """Ranks hold different numbers of tokens in each step. No graph can replay that, the loss must
    be averaged over tokens, and the z-loss is not."""
    if c.dynamic_context_parallel:
        required: Settings = {"calculate_per_token_loss": True, "moe_z_loss_coeff": None}
        if asked_impl(c.given) != "none":
            required["cuda_graph_impl"] = "none"
        yield from needs(c, "dynamic_context_parallel", **required)
