"""From the parsed command line to config fields, as Megatron's training script goes."""

from collections.abc import Callable
from typing import Any

from moeconf.config.subject import Unknown
from moeconf.config.versions import Span
from moeconf.flags.arguments import Arguments
from moeconf.flags.table import FlagTable
from moeconf.model.dtype import flagged_dtype

Compute = Callable[[Arguments], Any]

SHARED_WITH_LATENT = {
    f"yarn_{dest}": dest for dest in ("rotary_scaling_factor", "mscale", "mscale_all_dim")
}
_WIDE_RESIDUAL = "wide_residual_"


def wide_residual_controls(a: Arguments) -> list[str]:
    return [d for d in a.table.defaults if d.startswith(_WIDE_RESIDUAL) and "streams" not in d]


def _alone(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _dtype(a: Arguments) -> str:
    return flagged_dtype(a) or "float32"


def _activation(a: Arguments) -> str:
    if a.swiglu and (a.squared_relu or a.quick_geglu):
        raise Unknown("activation_func")
    if a.squared_relu:
        return "squared_relu"
    if a.quick_geglu:
        return "quick_gelu"
    return "silu" if a.swiglu else "gelu"


def _ffn_width(a: Arguments) -> Any:
    """SwiGLU has three matrices to GELU's two, so by default it is two thirds as wide."""
    if a.ffn_hidden_size is not None or not a.swiglu:
        return a.ffn_hidden_size
    if a.hidden_size is None:
        raise Unknown("hidden_size")
    return a.hidden_size * 8 // 3 // 64 * 64


def intermediate_size(a: Arguments) -> int:
    """The dense MLP's, with the default filled in."""
    if not (size := _ffn_width(a) or 4 * (a.hidden_size or 0)):
        raise Unknown("hidden_size")
    return int(size)


def _activation_fusion(a: Arguments) -> Any:
    return a.bias_swiglu_fusion if a.swiglu else a.bias_gelu_fusion and a.add_bias_linear


def _overlaps_p2p(a: Arguments) -> bool:
    return bool(a.overlap_p2p_comm and a.virtual_stages is not None)


def _attention_variant(a: Arguments) -> Any:
    if (hybrid := a.hybrid) and hybrid.compressed_attention:
        return "dsv4_hybrid"
    if a.experimental_attention_variant is None and hybrid and "D" in hybrid.symbols:
        return "dsa"
    return a.experimental_attention_variant


def _compression_ratios(a: Arguments) -> Any:
    hybrid = a.hybrid
    return (
        hybrid.compression_ratios()
        if hybrid and hybrid.compressed_attention
        else a.csa_compress_ratios
    )


def _wide_residual(a: Arguments) -> dict[str, Any] | None:
    if a.wide_residual_num_streams is None:
        return None
    dests = ["wide_residual_num_streams", *wide_residual_controls(a)]
    return {dest.removeprefix(_WIDE_RESIDUAL): getattr(a, dest) for dest in dests}


def _global_batch(a: Arguments) -> Any:
    """None where Megatron picks the size as it goes."""
    if a.decrease_batch_size_if_needed or a.step_batch_size_schedule is not None:
        return None
    if a.global_batch_size is None and a.micro_batch_size is not None:
        try:
            return a.micro_batch_size * a.batch_ranks
        except Unknown:
            return None
    return a.global_batch_size


def _rng_tracker(a: Arguments) -> bool:
    graphs = a.graph_impl
    return bool(
        a.te_rng_tracker
        or (graphs != "none" and "transformer_engine" in (graphs, a.transformer_impl))
    )


def _length_per_sample(a: Arguments) -> Any:
    length = a.max_seq_length_per_sample
    return a.sequence_length if length is None else length


def _for_yarn(dest: str) -> Compute:
    """Ordinary attention takes some of YaRN's settings from the flags of latent attention."""
    return lambda a: (
        getattr(a, dest) if a.position_embedding == "yarn" and not a.latent_attention else None
    )


def _variant_set_by_pattern(a: Arguments) -> Any:
    return "dsa" if a.hybrid and "D" in a.hybrid.symbols else a.experimental_attention_variant


def _graph_scope(a: Arguments) -> Any:
    return [] if "full" in a.graph_modules else a.cuda_graph_scope


_COMPUTED: dict[str, Compute] = {
    "num_layers": lambda a: a.layers,
    "mtp_num_layers": lambda a: a.mtp_layers,
    "is_hybrid_model": lambda a: a.is_hybrid_model or a.hybrid is not None,
    "hybrid_layer_pattern": lambda a: a.hybrid_text if a.hybrid else None,
    "multi_latent_attention": lambda a: a.latent_attention,
    "experimental_attention_variant": _attention_variant,
    "csa_compress_ratios": _compression_ratios,
    "mtp_hybrid_override_pattern": lambda a: (
        None if a.hybrid and a.hybrid.depths else a.mtp_hybrid_override_pattern
    ),
    "num_query_groups": lambda a: a.num_query_groups if a.group_query_attention else None,
    "rope_type": lambda a: a.rope_type or "yarn",
    **{field: _for_yarn(dest) for field, dest in SHARED_WITH_LATENT.items()},
    "use_rope_scaling": lambda a: a.use_rope_scaling or None,
    "rope_scaling_factor": lambda a: a.rope_scaling_factor if a.use_rope_scaling else None,
    # Trainers that fill it in themselves are given a stand-in, which is no value of the job.
    "max_position_embeddings": lambda a: (
        a.max_position_embeddings if "max_position_embeddings" in a.written else None
    ),
    "ffn_hidden_size": _ffn_width,
    "activation_func": _activation,
    "gated_linear_unit": lambda a: a.swiglu or (a.quick_geglu and not a.squared_relu),
    "add_qkv_bias": lambda a: a.add_qkv_bias or a.add_bias_linear,
    "share_embeddings_and_output_weights": lambda a: not a.untie_embeddings_and_output_weights,
    "wide_residual": _wide_residual,
    "hash_moe_vocab_size": lambda a: a.vocab_size,
    "moe_router_load_balancing_type": lambda a: _alone(a.moe_router_load_balancing_type),
    "moe_aux_loss_coeff": lambda a: _alone(a.moe_aux_loss_coeff),
    # Parallelism
    "sequence_parallel": lambda a: a.splits_sequence,
    "context_parallel_size": lambda a: a.context_ranks,
    "cp_comm_type": lambda a: _alone(a.cp_comm_type),
    "virtual_pipeline_model_parallel_size": lambda a: a.virtual_stages,
    "overlap_p2p_comm": _overlaps_p2p,
    "batch_p2p_comm": lambda a: not _overlaps_p2p(a),
    "deallocate_pipeline_outputs": lambda a: (
        not (a.use_megatron_fsdp and a.megatron_fsdp_version == 2)
    ),
    "sequence_packing_scheduler": lambda a: a.packing_scheduler,
    "max_seq_length_per_sample": _length_per_sample,
    "seq_length": lambda a: a.sequence_length,
    "global_batch_size": _global_batch,
    "position_embedding_type": lambda a: a.position_embedding,
    "finetuning_type": lambda a: "freeze" if a.freeze_all_layers else "full",
    # Precision, memory and fusions
    "params_dtype": _dtype,
    "pipeline_dtype": _dtype,
    "mamba_training_ssm_states_dtype": lambda a: {
        "fp32": "float32",
        "bf16": "bfloat16",
        "fp16": "float16",
    }.get(a.mamba_training_ssm_states_dtype, a.mamba_training_ssm_states_dtype),
    "fp8_param": lambda a: a.fp8_param_gather and not a.use_torch_fsdp2,
    "recompute_granularity": lambda a: a.granularity,
    "cpu_offloading": lambda a: a.cpu_offloading_num_layers > 0,
    "bias_activation_fusion": _activation_fusion,
    "apply_rope_fusion": lambda a: a.apply_rope_fusion and a.position_embedding == "rope",
    "persist_layer_norm": lambda a: not a.no_persist_layer_norm,
    "use_te_rng_tracker": _rng_tracker,
}
"""The fields that are more than a copy of one destination."""

_COMPUTED_OTHERWISE: dict[tuple[str, Compute], Span] = {
    ("cuda_graph_scope", _graph_scope): Span(until="0.17"),
    ("experimental_attention_variant", _variant_set_by_pattern): Span(until="0.19"),
    ("hybrid_layer_pattern", lambda a: a.hybrid_override_pattern): Span(until="0.16"),
    # The script does not yet pass YaRN's settings to a model with ordinary attention.
    **{(field, lambda a: None): Span(until="0.18") for field in SHARED_WITH_LATENT},
    # The flag starts the tracker, and does not reach the config.
    ("use_te_rng_tracker", lambda a: False): Span(until="0.19"),
}


def computed(table: FlagTable) -> dict[str, Compute]:
    """How a release works out each field that is more than a copy."""
    return _COMPUTED | dict(table.rows(_COMPUTED_OTHERWISE))
