"""CUDA graphs beside fine-grained offloading."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problems,
    megatron_error,
)
from moeconf.rules.megatron.examples import (
    graphs,
    offloading,
)
from moeconf.rules.megatron.findings import (
    SET,
    captured,
    clash,
    listed,
    needs,
)
from moeconf.rules.megatron.offloading import EXPERT_PARTS

_TE = "transformer_engine"


@megatron_error(
    "GRF013",
    hint="Capture parts other than moe; with local graphs, offload only expert_fc1, moe_act or "
    "fused_group_mlp.",
    bad=graphs("local", "attn") | offloading("core_attn"),
    good={"cuda_graph_impl": _TE},
    since="0.19",
)
def offloading_stays_outside_graphs(c: Subject) -> Problems:
    """Offloading cannot reach into a captured MoE layer. With local graphs it is limited to the
    experts' parts, and those must be left uncaptured."""
    if c.fine_grained_activation_offloading and c.cuda_graph_impl in ("local", _TE):
        if "moe" in c.cuda_graph_modules:
            yield clash(c, "fine_grained_activation_offloading", ("cuda_graph_modules", "moe"))
        elif c.cuda_graph_impl == "local" and not c.cuda_graph_modules:
            yield (
                "fine_grained_activation_offloading cannot be combined with local graphs of "
                "the whole layer"
            )
        if c.cuda_graph_impl == "local" and (
            others := [name for name in c.offload_modules or () if name not in EXPERT_PARTS]
        ):
            yield clash(c, *listed(c, "offload_modules", *dict.fromkeys(others)), "cuda_graph_impl")


@megatron_error(
    "GRF024",
    hint="Use cuda_graph_impl: transformer_engine, and capture parts other than moe.",
    bad=graphs("local", "attn") | offloading("core_attn"),
    good={"cuda_graph_impl": _TE},
    since="0.18",
    until="0.18",
)
def offloading_excludes_local_graphs(c: Subject) -> Problems:
    """Offloading works with neither Megatron's own per-layer graphs nor a captured MoE layer."""
    if c.fine_grained_activation_offloading:
        yield from needs(
            c, "fine_grained_activation_offloading", cuda_graph_impl=(_TE, "full_iteration", "none")
        )
        if c.cuda_graph_impl == _TE and (layer := captured(c, "moe")):
            yield clash(c, "fine_grained_activation_offloading", *layer)


@megatron_error(
    "GRF014",
    hint="Set cuda_graph_warmup_steps to at least 1.",
    bad=graphs(_TE, "attn") | offloading("core_attn") | {"cuda_graph_warmup_steps": 0},
    fix={"cuda_graph_warmup_steps": 3},
    since="0.18",
)
def offloading_needs_warmup(c: Subject) -> Problems:
    """Offloading learns what there is to offload in an ordinary step before the capture."""
    if (
        c.fine_grained_activation_offloading
        and c.cuda_graph_impl != "none"
        and c.cuda_graph_warmup_steps == 0
    ):
        yield ("fine-grained offloading runs with CUDA graphs, but cuda_graph_warmup_steps is 0")


@megatron_error(
    "GRF015",
    hint="Set fine_grained_offloading_max_inflight_offloads.",
    bad=graphs("full_iteration") | offloading("core_attn"),
    good={"fine_grained_offloading_max_inflight_offloads": 1},
    since="0.18",
)
def whole_step_graph_bounds_offloads(c: Subject) -> Problems:
    """In a graph of the whole step, memory is reused only after a wait that was captured, so the
    waits must be placed."""
    if c.fine_grained_activation_offloading and c.cuda_graph_impl == "full_iteration":
        yield from needs(
            c,
            "fine_grained_activation_offloading",
            "cuda_graph_impl",
            fine_grained_offloading_max_inflight_offloads=SET,
        )
