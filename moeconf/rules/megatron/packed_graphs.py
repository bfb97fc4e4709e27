"""CUDA graphs of packed batches."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problems,
    megatron_error,
)
from moeconf.rules.megatron.examples import (
    EP_OVERLAP,
    PACKING,
    PP2,
    graphs,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    SET,
    needs,
    needs_packages,
)

_PACKED = (
    PACKING
    | graphs("transformer_engine", "attn")
    | {"pad_packed_seq_alignment": "max", "cuda_graph_thd_max_packed_sequences": 8}
)


@megatron_error(
    "GRF016",
    hint="Set sequence_packing_scheduler: dp_balanced and hybrid_context_parallel: false, or "
    "unset the number.",
    bad={"cuda_graph_thd_max_packed_sequences": 8},
    good=PACKING,
)
def document_slots_need_static_packing(c: Subject) -> Problems:
    """The fixed number of documents is a bound for the packing scheduler, with context parallelism
    of fixed size."""
    if c.cuda_graph_thd_max_packed_sequences is not None:
        yield from needs(
            c,
            "cuda_graph_thd_max_packed_sequences",
            sequence_packing_scheduler="dp_balanced",
            hybrid_context_parallel=False,
        )


@megatron_error(
    "GRF017",
    hint="Set cuda_graph_thd_max_packed_sequences to at least 2.",
    bad=_PACKED | {"cuda_graph_thd_max_packed_sequences": 1},
    fix={"cuda_graph_thd_max_packed_sequences": 2},
)
def padding_takes_a_document_slot(c: Subject) -> Problems:
    """Padding, whether asked for or needed by MXFP8, is a document of its own."""
    if c.cuda_graph_thd_max_packed_sequences == 1 and (
        c.pad_packed_seq_alignment is not None or (c.fp8 and c.fp8_recipe == "mxfp8")
    ):
        yield "cuda_graph_thd_max_packed_sequences=1 leaves no slot beside the padding"


def _graphs_packed_batches(c: Subject) -> bool:
    return c.sequence_packing_scheduler is not None and c.cuda_graph_impl == "transformer_engine"


@megatron_error(
    "GRF018",
    hint="Pad to max, set cuda_graph_thd_max_packed_sequences, and capture attn alone.",
    bad=_PACKED | {"pad_packed_seq_alignment": None},
    good={"pad_packed_seq_alignment": "max"},
)
def packed_graphs_have_static_shapes(c: Subject) -> Problems:
    """A packed batch can be replayed only with fixed numbers of tokens and documents, and so far
    only through attention."""
    if _graphs_packed_batches(c):
        padding = ("max", c.max_seqlen_per_dp_cp_rank)
        yield from needs(
            c,
            "cuda_graph_impl",
            "sequence_packing_scheduler",
            pad_packed_seq_alignment=padding,
            cuda_graph_thd_max_packed_sequences=SET,
            cuda_graph_modules=["attn"],
        )


@megatron_error(
    "GRF019",
    hint="Turn off EP overlap, delayed weight gradients and the paged stash.",
    bad=_PACKED | EP_OVERLAP | PP2 | {"virtual_pipeline_model_parallel_size": 2},
    good={"overlap_moe_expert_parallel_comm": False},
)
def packed_graphs_keep_the_plain_pipeline(c: Subject) -> Problems:
    """Graphs of packed batches are assigned to micro-batches in the order of the ordinary pipeline
    schedule."""
    if _graphs_packed_batches(c) and c.pipeline_model_parallel_size > 1:
        yield from needs(
            c,
            "cuda_graph_impl",
            "sequence_packing_scheduler",
            "pipeline_model_parallel_size",
            overlap_moe_expert_parallel_comm=False,
            delay_wgrad_compute=False,
            moe_paged_stash=False,
        )


@megatron_error(
    "GRF020",
    hint="Install Transformer Engine 2.18 or later, or set cuda_graph_impl: none.",
    bad=_PACKED,
    good=graphs("none"),
    env=with_engine("2.17"),
)
def packed_graphs_need_recent_engine(c: Subject) -> Problems:
    """Transformer Engine captures packed batches from 2.18."""
    if _graphs_packed_batches(c):
        yield from needs_packages(
            c, "cuda_graph_impl", "sequence_packing_scheduler", transformer_engine="2.18"
        )
