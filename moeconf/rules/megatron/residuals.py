"""Hyper-connections and wide residuals."""

from moeconf.config.fields.memory import RecomputeModule
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.megatron.examples import (
    EP_OVERLAP,
    PP2,
    Settings,
    graphs,
    offloading,
    selective,
)
from moeconf.rules.megatron.findings import (
    SET,
    captured,
    clash,
    listed,
    needs,
    turned_on,
)

_MHC = selective("mhc") | {"enable_mhc_connections": True}
_SPLIT = "mhc_recompute_attn_cuda_graph_split"
_WIDE: Settings = {"wide_residual": {"num_streams": 2}}
_REPLAY = _WIDE | selective("residual_stream")


def _recomputes(c: Subject, module: RecomputeModule) -> bool:
    return c.recompute_granularity == "selective" and module in c.recompute_modules


@megatron_error(
    "RES001",
    hint="Set enable_mhc_connections: true, or drop the setting.",
    bad=selective("mhc"),
    good={"enable_mhc_connections": True},
)
def mhc_options_need_mhc(c: Subject) -> Problems:
    """Hyper-connections can be fused or recomputed only in a model that has them."""
    if c.use_fused_mhc:
        yield from needs(c, "use_fused_mhc", enable_mhc_connections=True)
    if _recomputes(c, "mhc"):
        yield from needs(c, ("recompute_modules", "mhc"), enable_mhc_connections=True)


@megatron_error(
    "RES002",
    hint="Set use_fused_mhc: true, or mhc_fused_backend: auto.",
    bad=_MHC | {"mhc_fused_backend": "triton"},
    good={"use_fused_mhc": True},
)
def mhc_backend_needs_fusion(c: Subject) -> Problems:
    """The backend chooses among fused kernels, which must be turned on."""
    if c.mhc_fused_backend != "auto":
        yield from needs(c, "mhc_fused_backend", use_fused_mhc=True)


@megatron_error(
    "RES003",
    hint="Remove mlp from recompute_modules, and turn fine-grained offloading off.",
    bad=_MHC | selective("mhc", "mlp"),
    good=selective("mhc"),
)
def mhc_recompute_stands_alone(c: Subject) -> Problems:
    """Hyper-connections are rebuilt by a hook of their own, which would fire inside an MLP's
    checkpoint or before offloaded tensors return."""
    if _recomputes(c, "mhc"):
        for other in [
            *listed(c, "recompute_modules", "mlp"),
            *turned_on(c, "fine_grained_activation_offloading"),
        ]:
            yield clash(c, other, ("recompute_modules", "mhc"))


@megatron_warning(
    "RES004",
    hint="Use selective recompute with mhc in recompute_modules.",
    bad={"enable_mhc_connections": True},
    good=selective("mhc"),
)
def mhc_is_costly_without_recompute(c: Subject) -> Problems:
    """Hyper-connections store several copies of the residual stream in every layer, and are cheap
    to compute again."""
    if c.enable_mhc_connections and not _recomputes(c, "mhc"):
        yield "hyper-connections are on, but not recomputed"


@megatron_error(
    "RES005",
    hint="Give the fields named the values shown; recompute mhc selectively instead.",
    bad=_MHC | {"fp32_residual_connection": True},
    good={"fp32_residual_connection": False},
    since="0.20",
    until="0.20",
)
def mhc_lacks_features(c: Subject) -> Problems:
    """Full recompute, the fused inference collective and float32 residuals all assume a single
    residual stream."""
    if c.enable_mhc_connections:
        yield from needs(
            c,
            "enable_mhc_connections",
            recompute_granularity=(None, "selective"),
            inference_fuse_tp_communication=False,
            fp32_residual_connection=False,
        )


@megatron_error(
    "RES014",
    hint="Give the fields named the values shown.",
    bad=_MHC | {"fp32_residual_connection": True},
    good={"fp32_residual_connection": False},
    since="0.21",
)
def mhc_has_several_streams(c: Subject) -> Problems:
    """The fused inference collective and float32 residuals assume a single residual stream."""
    if c.enable_mhc_connections:
        yield from needs(
            c,
            "enable_mhc_connections",
            inference_fuse_tp_communication=False,
            fp32_residual_connection=False,
        )


@megatron_error(
    "RES006",
    hint="Set overlap_moe_expert_parallel_comm: false.",
    bad=_MHC | EP_OVERLAP | PP2 | {"virtual_pipeline_model_parallel_size": 2},
    good={"overlap_moe_expert_parallel_comm": False},
)
def mhc_pipelines_exclude_ep_overlap(c: Subject) -> Problems:
    """Only the ordinary pipeline schedules pass several residual streams between stages."""
    if (
        c.enable_mhc_connections
        and c.pipeline_model_parallel_size > 1
        and c.overlap_moe_expert_parallel_comm
    ):
        yield clash(
            c,
            "overlap_moe_expert_parallel_comm",
            "enable_mhc_connections",
            "pipeline_model_parallel_size",
        )


@megatron_error(
    "RES008",
    hint="Keep one of the two.",
    bad=_WIDE | _MHC,
    good={"wide_residual": None},
)
def one_kind_of_residual_streams(c: Subject) -> Problems:
    """Wide residuals and hyper-connections are two designs for the same part of the model."""
    if c.wide_residual is not None and c.enable_mhc_connections:
        yield clash(c, "wide_residual", "enable_mhc_connections")


@megatron_error(
    "RES009",
    hint="Give the fields named the values shown.",
    bad=_WIDE | PP2,
    good={"pipeline_model_parallel_size": 1},
    since="0.20",
    until="0.20",
)
def wide_residual_lacks_features(c: Subject) -> Problems:
    """Pipeline buffers, CUDA graphs, the fused inference collective and heterogeneous blocks all
    assume a residual of hidden_size."""
    if c.wide_residual is not None:
        yield from _plain_residuals(c, cuda_graph_impl="none")


@megatron_error(
    "RES015",
    hint="Give the fields named the values shown.",
    bad=_WIDE | graphs("local"),
    good={"inference_cuda_graph_scope": "block"},
    since="0.21",
)
def wide_residual_is_captured_as_a_block(c: Subject) -> Problems:
    """Pipeline buffers, the fused inference collective, heterogeneous blocks and every graph but
    one of the whole inference block assume a residual of hidden_size."""
    if c.wide_residual is not None:
        whole = c.given.inference_cuda_graph_scope == "block"
        whole = whole and not _recomputes(c, "residual_stream")  # no graph can hold the replay
        yield from _plain_residuals(c, cuda_graph_impl=("none", "local") if whole else "none")


def _plain_residuals(c: Subject, cuda_graph_impl: str | tuple[str, ...]) -> Problems:
    return needs(
        c.given,
        "wide_residual",
        pipeline_model_parallel_size=1,
        cuda_graph_impl=cuda_graph_impl,
        enable_cuda_graph=False,
        external_cuda_graph=False,
        inference_fuse_tp_communication=False,
        heterogeneous_block_specs=False,
    )


@megatron_error(
    "RES010",
    hint="Keep retention_max_forget between 0 and 1, and retention_init between 1 less that and 1.",
    bad={"wide_residual": {"num_streams": 2, "learned_retention": True, "retention_init": 0.5}},
    good={"wide_residual": {"num_streams": 2, "learned_retention": True}},
)
def retention_starts_within_its_range(c: Subject) -> Problems:
    """A learnt retention factor is a sigmoid squeezed between 1 - retention_max_forget and 1, and
    never reaches either end."""
    if (wide := c.wide_residual) is not None and wide.learned_retention:
        if not 0 < wide.retention_max_forget < 1:
            yield (
                f"wide_residual.retention_max_forget={wide.retention_max_forget} is not "
                "between 0 and 1"
            )
        elif not 1 - wide.retention_max_forget < wide.retention_init < 1:
            yield (
                f"wide_residual.retention_init={wide.retention_init} is not between "
                f"{1 - wide.retention_max_forget:g} and 1"
            )


@megatron_error(
    "RES011",
    hint="Set wide_residual, or remove residual_stream from recompute_modules.",
    bad=selective("residual_stream"),
    good=_WIDE,
)
def residual_recompute_needs_wide_residual(c: Subject) -> Problems:
    """The module residual_stream stands for the reads and writes of a wide residual."""
    if _recomputes(c, "residual_stream"):
        yield from needs(c, ("recompute_modules", "residual_stream"), wide_residual=SET)


@megatron_error(
    "RES012",
    hint="Use selective recompute with residual_stream in recompute_modules, or unset the count.",
    bad=_WIDE | {"residual_stream_recompute_num_layers": 2},
    fix={"residual_stream_recompute_num_layers": None},
)
def residual_blocks_need_residual_recompute(c: Subject) -> Problems:
    """The count says how many layers' residuals are recomputed together."""
    if (
        c.residual_stream_recompute_num_layers is not None
        and "residual_stream" not in c.recompute_modules
    ):
        yield (
            "residual_stream_recompute_num_layers is set, but residual_stream is not in "
            "recompute_modules"
        )


@megatron_warning(
    "RES013",
    hint="Remove attn_norm and mlp_norm from offload_modules.",
    bad=_REPLAY | offloading("attn_norm", "core_attn"),
    good=offloading("core_attn"),
)
def replayed_norms_are_not_offloaded(c: Subject) -> Problems:
    """Recomputing a wide residual also recomputes the norms that read it, so their inputs are not
    saved."""
    if (
        _recomputes(c, "residual_stream")
        and c.fine_grained_activation_offloading
        and listed(c, "offload_modules", "attn_norm", "mlp_norm")
    ):
        yield (
            "norms that read a recomputed residual_stream are not offloaded, though "
            "offload_modules lists them"
        )


@megatron_error(
    "RES016",
    hint="Set use_fused_mhc: false.",
    bad=_MHC | {"use_fused_mhc": True, "mhc_keep_mappings_in_fp32": True},
    good={"use_fused_mhc": False},
    since="0.21",
)
def fused_mhc_has_one_formula(c: Subject) -> Problems:
    """The fused kernels add the norm's epsilon outside the root, and return mappings in the model's
    type."""
    if c.use_fused_mhc and (
        options := turned_on(c, "mhc_norm_eps_inside_sqrt", "mhc_keep_mappings_in_fp32")
    ):
        yield clash(c, "use_fused_mhc", *options)


@megatron_error(
    "RES017",
    hint="Give the fields named the values shown.",
    bad=_MHC | {_SPLIT: True},
    good=graphs("transformer_engine", "attn"),
    since="0.21",
)
def mhc_split_captures_attention_alone(c: Subject) -> Problems:
    """The split lets Transformer Engine capture attention while the hyper-connections around it are
    recomputed outside the graph."""
    if c.mhc_recompute_attn_cuda_graph_split:
        yield from needs(
            c,
            _SPLIT,
            enable_mhc_connections=True,
            cuda_graph_impl="transformer_engine",
            cuda_graph_modules=["attn"],
            recompute_granularity="selective",
        )
        if set(c.recompute_modules) - {"mla_up_proj"} != {"mhc"}:
            yield from needs(c, _SPLIT, recompute_modules=(["mhc"], ["mhc", "mla_up_proj"]))


@megatron_error(
    "RES018",
    hint="Give the fields named the values shown.",
    bad=_MHC | graphs("transformer_engine", "attn"),
    good={_SPLIT: True},
    since="0.21",
)
def captured_mhc_is_plain(c: Subject) -> Problems:
    """A graph that holds hyper-connections cannot recompute, offload or overlap them. Transformer
    Engine's takes packed batches only with the split, and neither a repeated MTP layer nor a whole
    MoE layer."""
    if c.enable_mhc_connections and c.cuda_graph_impl in ("transformer_engine", "full_iteration"):
        required: Settings = {
            "fine_grained_activation_offloading": False,
            "cpu_offloading": False,
            "overlap_moe_expert_parallel_comm": False,
        }
        by_layer = c.cuda_graph_impl == "transformer_engine"
        if _recomputes(c, "mhc") or (by_layer and c.sequence_packing_scheduler is not None):
            required[_SPLIT] = True
        if by_layer:
            required["mtp_use_repeated_layer"] = False
        yield from needs(c, "cuda_graph_impl", "enable_mhc_connections", **required)
        if by_layer and c.num_moe_experts and (not c.cuda_graph_modules or captured(c, "moe")):
            yield Problem(
                "with enable_mhc_connections, cuda_graph_modules must leave the experts out",
                fixes=[{"cuda_graph_modules": ["attn"]}],
            )
