"""Overlapping expert communication with computation."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.megatron.examples import (
    BF16,
    EP2,
    EP_OVERLAP,
    FLEX,
    FULL_RECOMPUTE,
    GROUPED,
    NO_DROPOUT,
    NO_RECOMPUTE,
    PP2,
    graphs,
    offloading,
    scopes,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    captured,
    clash,
    listed,
    needs,
    needs_packages,
    turned_on,
)

_OVERLAP = "overlap_moe_expert_parallel_comm"
_NO_FULL_RECOMPUTE = NO_RECOMPUTE | {"recompute_granularity": (None, "selective")}


@megatron_error(
    "OVL001",
    hint="Use several expert-parallel ranks with the alltoall or flex dispatcher, or turn the "
    "overlap off.",
    bad=EP_OVERLAP | {"moe_token_dispatcher_type": "allgather"},
    good={"moe_token_dispatcher_type": "alltoall"},
)
def ep_overlap_needs_all_to_alls(c: Subject) -> Problems:
    """What is hidden is the all-to-all between expert-parallel ranks, so there must be one."""
    if c.overlap_moe_expert_parallel_comm:
        if c.expert_model_parallel_size == 1:
            yield clash(c, _OVERLAP, "expert_model_parallel_size")
        else:
            yield from needs(c, _OVERLAP, moe_token_dispatcher_type=("alltoall", "flex"))


@megatron_error(
    "OVL002",
    hint="Set virtual_pipeline_model_parallel_size.",
    bad=EP_OVERLAP | PP2,
    fix={"virtual_pipeline_model_parallel_size": 2},
)
def ep_overlap_needs_interleaving(c: Subject) -> Problems:
    """With several stages, only the interleaved schedule runs one micro-batch's forward pass beside
    another's backward pass."""
    if (
        c.overlap_moe_expert_parallel_comm
        and c.pipeline_model_parallel_size > 1
        and c.virtual_pipeline_model_parallel_size is None
    ):
        yield (
            f"{_OVERLAP} on {c.pipeline_model_parallel_size} stages needs "
            "virtual_pipeline_model_parallel_size to be set"
        )


@megatron_error(
    "OVL003",
    hint="Recompute smaller modules selectively, such as moe_act, or turn the overlap off.",
    bad=EP_OVERLAP | FULL_RECOMPUTE,
    good=NO_RECOMPUTE,
    since="0.17",
    until="0.20",
)
def ep_overlap_excludes_layer_recompute(c: Subject) -> Problems:
    """The overlap runs an MoE layer in separate pieces, so no checkpoint may span it."""
    if c.overlap_moe_expert_parallel_comm:
        yield from needs(c, _OVERLAP, **_NO_FULL_RECOMPUTE)
        for layer in listed(c, "recompute_modules", "moe"):
            yield clash(c, layer, _OVERLAP)


@megatron_error(
    "OVL012",
    hint="Recompute modules selectively, or turn the overlap off.",
    bad=EP_OVERLAP | FULL_RECOMPUTE,
    good=NO_RECOMPUTE,
    until="0.16",
)
def ep_overlap_excludes_full_recompute(c: Subject) -> Problems:
    """The overlap runs a layer in separate pieces, which a checkpoint of the whole layer cannot
    span."""
    if c.overlap_moe_expert_parallel_comm:
        yield from needs(c, _OVERLAP, **_NO_FULL_RECOMPUTE)


@megatron_error(
    "OVL013",
    hint="Give the fields named the values shown.",
    bad=EP_OVERLAP | FULL_RECOMPUTE,
    good=NO_DROPOUT,
    since="0.21",
)
def ep_overlap_replays_layers_itself(c: Subject) -> Problems:
    """Under full recompute the overlapping schedule runs layers again by itself. It restores no
    random state or FP8 history, and knows no graphs, offloading or split inputs. No other
    checkpoint may span an MoE layer."""
    if not c.overlap_moe_expert_parallel_comm:
        return
    if c.recompute_granularity == "full":
        required = NO_DROPOUT | {
            "cuda_graph_impl": "none",
            "distribute_saved_activations": False,
            "fine_grained_activation_offloading": False,
            "moe_paged_stash": False,
        }
        if c.mtp_num_layers and c.recompute_method == "uniform":
            required["recompute_num_layers"] = 1
        yield from needs(c, _OVERLAP, "recompute_granularity", **required)
        if c.fp8 and c.fp8_recipe == "delayed":
            yield clash(c, _OVERLAP, "recompute_granularity", "fp8_recipe")
    else:
        yield from needs(c, _OVERLAP, recompute_method=None, recompute_num_layers=None)
    for layer in listed(c, "recompute_modules", "moe"):
        yield clash(c, layer, _OVERLAP)


@megatron_error(
    "OVL004",
    hint="Set bf16: true, or turn the overlap off.",
    bad=EP2 | {_OVERLAP: True},
    good=BF16,
)
def ep_overlap_needs_half_precision(c: Subject) -> Problems:
    """The overlapping schedule is written for 16-bit models."""
    if c.overlap_moe_expert_parallel_comm and not (c.bf16 or c.fp16):
        yield Problem(f"{_OVERLAP} needs bf16 or fp16", fixes=[{_OVERLAP: False}])


@megatron_error(
    "OVL005",
    hint="Turn off one of the two.",
    bad=EP_OVERLAP | {"overlap_dispatch_backward_with_experts_wgrad": True},
    good={"overlap_dispatch_backward_with_experts_wgrad": False},
)
def one_thing_hides_the_all_to_all(c: Subject) -> Problems:
    """The overlapping schedule fills the time of each all-to-all itself, which leaves none for the
    shared expert or the experts' weight gradients."""
    if c.overlap_moe_expert_parallel_comm:
        yield from needs(
            c,
            _OVERLAP,
            moe_shared_expert_overlap=False,
            overlap_dispatch_backward_with_experts_wgrad=False,
        )


@megatron_error(
    "OVL006",
    hint="Set overlap_moe_expert_parallel_comm: false.",
    bad=EP_OVERLAP | {"mtp_num_layers": 2},
    good={_OVERLAP: False},
    until="0.20",
)
def ep_overlap_knows_the_layers(c: Subject) -> Problems:
    """The overlapping schedule takes layers apart by hand. It knows one MTP layer at most, and
    neither hash routing nor wide residuals."""
    if c.overlap_moe_expert_parallel_comm:
        if c.mtp_num_layers is not None and c.mtp_num_layers > 1:
            yield clash(c, _OVERLAP, "mtp_num_layers")
        for feature in turned_on(c, "moe_num_hash_layers", "wide_residual"):
            yield clash(c, _OVERLAP, feature)


@megatron_error(
    "OVL014",
    hint="Set overlap_moe_expert_parallel_comm: false.",
    bad=EP_OVERLAP | {"mtp_num_layers": 2, "mtp_use_repeated_layer": True},
    good={_OVERLAP: False},
    since="0.21",
)
def ep_overlap_knows_plain_mtp_layers(c: Subject) -> Problems:
    """The overlapping schedule takes layers apart by hand. It knows neither hash routing nor wide
    residuals, and several MTP layers only if they are separate, plain and not recomputed."""
    if c.overlap_moe_expert_parallel_comm:
        if c.mtp_num_layers is not None and c.mtp_num_layers > 1:
            yield from needs(
                c,
                _OVERLAP,
                "mtp_num_layers",
                mtp_use_repeated_layer=False,
                mtp_hsm=False,
                enable_mhc_connections=False,
                recompute_granularity=(None, "selective"),
            )
        for feature in turned_on(c, "moe_num_hash_layers", "wide_residual"):
            yield clash(c, _OVERLAP, feature)


@megatron_error(
    "OVL015",
    hint="Leave mtp_num_layers unset.",
    bad=EP_OVERLAP | {"mtp_num_layers": 0},
    fix={"mtp_num_layers": None},
    until="0.18",
)
def ep_overlap_takes_no_zero_for_mtp(c: Subject) -> Problems:
    """With the overlap on, a model without MTP layers must say null; 0 is refused."""
    if c.overlap_moe_expert_parallel_comm and c.mtp_num_layers == 0:
        yield f"{_OVERLAP} needs mtp_num_layers to be null or 1 (it is 0)"


@megatron_error(
    "OVL016",
    hint="Use several pipeline stages, or turn the overlap off.",
    bad=EP_OVERLAP | {"mtp_num_layers": 1},
    good={_OVERLAP: False},
    until="0.17",
)
def ep_overlap_runs_mtp_in_a_pipeline(c: Subject) -> Problems:
    """The overlapping schedule for a single stage does not run the MTP layer."""
    if (
        c.overlap_moe_expert_parallel_comm
        and c.mtp_num_layers == 1
        and c.pipeline_model_parallel_size == 1
    ):
        yield clash(c, _OVERLAP, "mtp_num_layers", "pipeline_model_parallel_size")


@megatron_error(
    "OVL007",
    hint="Remove expert_fc1 from offload_modules.",
    bad=EP_OVERLAP
    | FLEX
    | offloading("expert_fc1", "mlp_norm")
    | {"moe_flex_dispatcher_backend": "ncclep"},
    good={"offload_modules": ["mlp_norm"]},
)
def ep_overlap_frees_ncclep_input(c: Subject) -> Problems:
    """Offloading expert_fc1 makes it keep its input, which the overlapping schedule frees early
    under NCCL EP."""
    if (
        c.overlap_moe_expert_parallel_comm
        and c.fine_grained_activation_offloading
        and c.moe_token_dispatcher_type == "flex"
        and c.moe_flex_dispatcher_backend == "ncclep"
    ):
        for offloaded in listed(c, "offload_modules", "expert_fc1"):
            yield clash(c, offloaded, _OVERLAP, "moe_flex_dispatcher_backend")


@megatron_error(
    "OVL008",
    hint="Remove moe and mlp from cuda_graph_modules.",
    bad=EP_OVERLAP | graphs("transformer_engine", "attn", "mlp") | {"moe_layer_freq": 2},
    good={"cuda_graph_modules": ["attn"]},
)
def ep_overlap_keeps_mlps_out_of_graphs(c: Subject) -> Problems:
    """The overlapping schedule cannot take apart an MLP that Transformer Engine has captured
    whole."""
    if c.overlap_moe_expert_parallel_comm and c.cuda_graph_impl == "transformer_engine":
        for module in captured(c, "moe", "mlp"):
            yield clash(c, module, _OVERLAP)


@megatron_error(
    "OVL009",
    hint="Set overlap_moe_expert_parallel_comm: true, or turn the setting off.",
    bad=EP2 | BF16 | {"delay_wgrad_compute": True},
    good={_OVERLAP: True},
)
def refinements_need_ep_overlap(c: Subject) -> Problems:
    """These settings reorder work within the overlapping schedule."""
    for refinement in turned_on(c, "delay_wgrad_compute", "ep_overlap_early_attn_memory_release"):
        yield from needs(c, refinement, overlap_moe_expert_parallel_comm=True)


@megatron_error(
    "OVL010",
    hint="Install torch 2.6 or later, or turn the overlap off.",
    bad=EP_OVERLAP,
    good={_OVERLAP: False},
    env={"versions": {"torch": "2.5"}},
)
def ep_overlap_needs_recent_torch(c: Subject) -> Problems:
    """Before torch 2.6 the overlapping schedule hangs."""
    if c.overlap_moe_expert_parallel_comm:
        yield from needs_packages(c, _OVERLAP, torch="2.6")


@megatron_error(
    "OVL011",
    hint="Install a later Transformer Engine, or turn the setting off.",
    bad=EP2 | GROUPED | {"overlap_dispatch_backward_with_experts_wgrad": True},
    good={"overlap_dispatch_backward_with_experts_wgrad": False},
    env=with_engine("2.2"),
)
def delayed_gradients_need_recent_engine(c: Subject) -> Problems:
    """Transformer Engine can put off the experts' weight gradients from 2.3, and any inside its
    CUDA graphs from 2.10."""
    if c.overlap_dispatch_backward_with_experts_wgrad:
        yield from needs_packages(
            c, "overlap_dispatch_backward_with_experts_wgrad", transformer_engine="2.3"
        )
    if c.delay_wgrad_compute and c.cuda_graph_impl == "transformer_engine":
        yield from needs_packages(
            c, "delay_wgrad_compute", "cuda_graph_impl", transformer_engine="2.10"
        )


@megatron_error(
    "OVL017",
    hint="Set cuda_graph_impl to transformer_engine or none.",
    bad=EP_OVERLAP | scopes("local", "attn"),
    good={"cuda_graph_impl": "transformer_engine"},
    until="0.17",
)
def ep_overlap_excludes_local_graphs(c: Subject) -> Problems:
    """The overlapping schedule can replay Transformer Engine's graphs only."""
    if c.overlap_moe_expert_parallel_comm:
        yield from needs(c, _OVERLAP, cuda_graph_impl=("transformer_engine", "none"))


@megatron_error(
    "OVL018",
    hint="Set moe_use_legacy_grouped_gemm: false.",
    bad=EP_OVERLAP | GROUPED | {"delay_wgrad_compute": True, "moe_use_legacy_grouped_gemm": True},
    good={"moe_use_legacy_grouped_gemm": False},
    until="0.16",
)
def legacy_experts_cannot_delay_gradients(c: Subject) -> Problems:
    """The legacy grouped experts compute input and weight gradients in one step."""
    if c.delay_wgrad_compute and c.moe_use_legacy_grouped_gemm:
        yield clash(c, "moe_use_legacy_grouped_gemm", "delay_wgrad_compute")


@megatron_warning(
    "OVL019",
    hint="Set moe_ncclep_static_shape: true, which needs the op fuser on Blackwell; or turn the "
    "overlap off.",
    bad=EP_OVERLAP
    | FLEX
    | {"moe_flex_dispatcher_backend": "ncclep", "moe_expert_rank_capacity_factor": 2.0},
    good={_OVERLAP: False},
    since="0.19",
    until="0.19",
)
def dynamic_ncclep_stalls_the_overlap(c: Subject) -> Problems:
    """Without fixed shapes NCCL EP waits for token counts on the host, and nothing overlaps
    meanwhile."""
    if (
        c.overlap_moe_expert_parallel_comm
        and c.moe_token_dispatcher_type == "flex"
        and c.moe_flex_dispatcher_backend == "ncclep"
        and not c.moe_ncclep_static_shape
    ):
        yield f"{_OVERLAP} gains nothing on NCCL EP without moe_ncclep_static_shape"
