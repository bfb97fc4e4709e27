"""How the model and its input are split over ranks."""

from typing import Annotated, Literal

from moeconf.config.declare import (
    Affects,
    Formerly,
    Only,
    PositiveInt,
    Since,
    Until,
    topic,
)

CPCommType = Literal["p2p", "all_gather", "allgather", "a2a", "a2a+p2p"]
CPLayout = Literal["contiguous", "zigzag"]


@topic
class ParallelismFields:
    """Parallel sizes."""

    tensor_model_parallel_size: Annotated[PositiveInt, Affects.LAYOUT] = 1
    """Tensor parallelism (TP): how many ranks share each attention and dense MLP weight matrix."""

    tensor_parallel_num_weight_shards: Annotated[
        PositiveInt | None, Since("0.19"), Affects.LAYOUT
    ] = None
    """Pieces into which each dense weight is cut, counting TP and generalized TP (GTP). A multiple
    of TP; anything above TP turns GTP on."""

    gtp_weight_remat_size: Annotated[PositiveInt, Since("0.19"), Affects.LAYOUT] = 1
    """Ranks that each store a slice of a TP shard and gather it before use. Worked out from
    `tensor_parallel_num_weight_shards` when that is set."""

    gtp_remat_nccl_ub: Annotated[list[Literal["ag", "rs"]] | bool | None, Since("0.21")] = None
    """Which buffers of dense GTP lie in NCCL's symmetric memory: those for gathering weights
    (`ag`), those for scattering gradients (`rs`)."""

    tensor_parallel_num_sequence_shards: Annotated[PositiveInt | None, Since("0.20")] = None
    """Pieces into which a sequence is cut inside one weight-sharding group. Unset means TP under
    sequence parallelism, and 1 without it."""

    pipeline_model_parallel_comm_backend: Literal["nccl", "ucc"] | None = None
    """Library that carries tensors between pipeline stages. Unset uses that of the default process
    group."""

    pipeline_model_parallel_size: Annotated[PositiveInt, Affects.LAYOUT] = 1
    """Pipeline parallelism (PP): how many ranks the stack of layers is dealt out to."""

    virtual_pipeline_model_parallel_size: Annotated[PositiveInt | None, Affects.LAYOUT] = None
    """Virtual pipeline size (VPP): separate chunks of layers on each pipeline rank. Setting it
    selects the interleaved schedule, which idles less."""

    sequence_parallel: bool = False
    """Split norms and dropout along the sequence over the TP ranks, which saves activation
    memory."""

    context_parallel_size: Annotated[PositiveInt, Affects.LAYOUT] = 1
    """Context parallelism (CP): how many ranks share each sequence, attention included."""

    hierarchical_context_parallel_sizes: list[PositiveInt] | None = None
    """Group sizes for `a2a+p2p` context parallelism, the all-to-all level first. Their product is
    CP."""

    max_seqlen_per_dp_cp_rank: Annotated[PositiveInt | None, Affects.BATCH] = None
    """Token budget of one rank when sequences are packed; usually the longest sequence divided by
    CP."""

    max_seq_length_per_sample: Annotated[PositiveInt | None, Since("0.21"), Affects.BATCH] = None
    """Longest sequence of the job, by which NCCL EP sizes its buffers if no token budget is set."""

    hybrid_context_parallel: Annotated[bool, Until("0.20")] = False
    """Choose a CP size for each packed sample so that ranks get even work."""

    dynamic_context_parallel: Annotated[
        bool, Formerly("hybrid_context_parallel"), Since("0.21")
    ] = False
    """Give each packed sample as many CP ranks as its length calls for."""

    min_dynamic_context_parallel_size: Annotated[PositiveInt, Since("0.21")] = 1
    """The fewest CP ranks that a sample gets under `dynamic_context_parallel`."""

    sequence_packing_scheduler: Annotated[
        Literal["dp_balanced", "default_dynamic_cp"] | None,
        Since("0.20"),
        Only(("default_dynamic_cp",), since="0.21"),
        Affects.BATCH,
    ] = None
    """Pack sequences of different lengths, evening out the load over data-parallel ranks. Turns on
    `variable_seq_lengths`."""

    pad_packed_seq_alignment: Annotated[PositiveInt | Literal["max"] | None, Since("0.20")] = None
    """Round each rank's packed tokens up to a multiple of this, or with `max` up to its whole token
    budget."""

    expert_model_parallel_size: Annotated[PositiveInt, Affects.LAYOUT] = 1
    """Expert parallelism (EP): how many ranks the experts of a layer are dealt out to."""

    expert_tensor_parallel_size: Annotated[PositiveInt | None, Affects.LAYOUT] = None
    """Expert tensor parallelism (ETP): how many ranks share each expert's matrices. Unset means
    TP."""

    expert_tensor_parallel_num_weight_shards: Annotated[
        PositiveInt | None, Since("0.19"), Affects.LAYOUT
    ] = None
    """Pieces into which each expert weight is cut, counting ETP and expert GTP. A multiple of
    ETP."""

    expert_gtp_weight_remat_size: Annotated[PositiveInt, Since("0.19"), Affects.LAYOUT] = 1
    """Ranks that each store a slice of an ETP shard. Worked out from
    `expert_tensor_parallel_num_weight_shards` when that is set."""

    gtp_expert_remat_nccl_ub: Annotated[list[Literal["ag", "rs"]] | bool | None, Since("0.21")] = (
        None
    )
    """The same choice as `gtp_remat_nccl_ub`, for the experts' weights."""

    moe_extended_tp: Annotated[bool, Until("0.16")] = False
    """Has no effect. `expert_tensor_parallel_size` took over its job."""


@topic
class ContextParallelFields:
    """How context-parallel ranks cooperate."""

    cp_comm_type: CPCommType | list[CPCommType] | None = None
    """How CP ranks exchange keys and values: round a ring (`p2p`), all at once (`all_gather`), by
    trading heads for tokens (`a2a`), or on two levels (`a2a+p2p`). One name, or one for each
    layer."""

    linear_cp_mode: Annotated[Literal["headwise", "chunkwise"], Since("0.20")] = "headwise"
    """Whether CP ranks of a recurrent or linear-attention layer divide its heads or its
    sequence."""

    linear_cp_layout: Annotated[CPLayout, Since("0.20")] = "zigzag"
    """Which tokens a CP rank holds in linear-attention layers: one run, or a piece from either
    end."""

    attention_cp_layout: Annotated[CPLayout, Since("0.20")] = "zigzag"
    """Which tokens a CP rank holds in softmax attention. `zigzag` evens out the work of a causal
    mask."""
