"""What a field may turn out to be, where a file leaves it open and it bears on memory."""

from collections.abc import Iterator
from typing import Any

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.layers import COUNTED, EDGES
from moeconf.readers.values import precision_fields
from moeconf.rules.edits import CP, EP, ETP, LAYOUT, PP, TP, VPP

Choices = tuple[Edit, ...]
"""Values for fields that act together. Only those of them that are open get the value.
Of two that weigh the same in a job, the later counts as the heavier."""

_MOST_GPUS = 4096
"""Bounds the parallel sizes of a job whose GPU count is unknown."""
SPLIT_FIELDS = (LAYOUT, *EDGES, *COUNTED)


def _each(field: str, *values: Any) -> Choices:
    return tuple({field: value} for value in values)


def _together(fields: tuple[str, ...], *rows: tuple[Any, ...]) -> Choices:
    return tuple(dict(zip(fields, row, strict=True)) for row in rows)


_RECOMPUTE = ("recompute_granularity", "recompute_method", "recompute_num_layers")
_MODULES = ["core_attn", "layernorm", "mla_up_proj", "mlp", "moe"]
_OFFLOAD = ("optimizer_cpu_offload", "optimizer_offload_fraction", "use_precision_aware_optimizer")
_STATE_DTYPES = ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")

CHOICES: tuple[Choices, ...] = (
    (precision_fields("bfloat16"), precision_fields("float16"), precision_fields("float32")),
    _together(
        ("fp8", "fp8_recipe", "fp8_param"),
        (None, "delayed", False),
        ("e4m3", "blockwise", False),
        ("e4m3", "blockwise", True),
    ),
    _together(("fp4", "fp4_param"), (None, False)),
    _together(_RECOMPUTE, ("full", "uniform", 1), ("full", "uniform", 10**6), (None, "block", 1)),
    _each("recompute_modules", _MODULES, []),
    _together(
        ("cross_entropy_loss_fusion", "cross_entropy_fusion_impl"),
        (True, "te"),
        (False, "native"),
        (True, "native"),
    ),
    _each("moe_token_dispatcher_type", "flex", "alltoall", "allgather"),
    _each("moe_router_dtype", None, "fp64"),
    _each("moe_expert_capacity_factor", 1.0, None),
    _each("moe_expert_rank_capacity_factor", None, 1.0),
    _each("microbatch_group_size_per_vp_stage", None),
    _each("attention_backend", "auto", "flash", "unfused"),
    _each("transformer_impl", "transformer_engine", "local"),
    _each("cp_comm_type", "p2p", "all_gather"),
    _each("cuda_graph_impl", "none", "transformer_engine"),
    _each("attention_dropout", 0.0, 0.1),
    _each("hidden_dropout", 0.0, 0.1),
    _each("lora_dropout", 0.0, 0.1),
    _each("lora_expert_sharing", "both", "none"),
    _each("normalization", "RMSNorm", "LayerNorm"),
    _each("optimizer", "adam", "sgd", "muon"),
    _together(_OFFLOAD, (False, 0.0, False), (False, 0.0, True), (True, 1.0, True)),
    _together(_STATE_DTYPES, ("fp32",) * 4, ("bf16", "fp16", "fp8", "fp8")),
    _together(
        ("use_megatron_fsdp", "data_parallel_sharding_strategy"),
        (False, "no_shard"),
        (True, "optim_grads_params"),
    ),
    _each("finetuning_type", "full"),
)

UNLIKELY: tuple[Choices, ...] = (_each("finetuning_type", "lora"),)
"""A file that is silent on these is taken not to mean them. They only keep it from an error."""

LEAST: dict[str, Any] = {
    "max_tokens_per_gpu": None,
    "lora_rank": 1,
    "num_distributed_optimizer_instances": 1,
    "mtp_num_layers": None,
    "ffn_hidden_size": 1,
    "kv_channels": 1,
    "num_query_groups": 1,
    "num_moe_experts": 1,
    "moe_ffn_hidden_size": 1,
    "moe_router_topk": 1,
    "moe_shared_expert_intermediate_size": None,
}
"""Sizes with no upper bound, each at the value that takes the least memory."""

SIZES = ("seq_length", "micro_batch_size", "vocab_size")
"""Where these are open they count as not stated, which the phases know how to price."""

WEIGHTLESS = frozenset(
    {
        "activation_func_clamp_value",
        "make_vocab_size_divisible_by",
        "max_position_embeddings",
        "position_embedding_type",
        "softmax_type",
    }
)


def parallel_sizes(c: Subject, open_fields: frozenset[str]) -> Iterator[Choices]:
    """Each size at 1 and at the most that the stated ones leave room for.

    All of those together may not tile the GPUs. They are a bound, and no layout.
    """
    gpus = c.env.gpus or _MOST_GPUS

    def room(*others: str) -> int:
        left = gpus
        for name in others:
            left //= 1 if name in open_fields else getattr(c, name)
        return max(1, left)

    widest = min(room(CP, PP), c.num_attention_heads)
    tp = widest if TP in open_fields else c.tensor_model_parallel_size
    yield _together((TP, "sequence_parallel"), (1, False), (widest, tp > 1))
    yield _each(CP, 1, room(TP, PP))
    yield _each(PP, 1, min(room(TP, CP), room(EP, ETP), c.num_layers))
    if c.num_moe_experts:
        yield _each(EP, 1, min(room(ETP, PP), c.num_moe_experts))
        yield _each(ETP, 1, room(EP, PP))


def smallest_batch(c: Subject) -> Choices:
    """A global batch of one micro-batch for each copy of the model, which fills no pipeline."""
    ranks = c.tensor_model_parallel_size * c.context_parallel_size * c.pipeline_model_parallel_size
    copies = max(1, (c.env.gpus or ranks) // ranks)
    return _each("global_batch_size", copies * (c.micro_batch_size or 1))


COVERED = frozenset(
    [field for choices in CHOICES for edit in choices for field in edit]
    + [*SIZES, *WEIGHTLESS, *SPLIT_FIELDS, TP, CP, PP, EP, ETP, VPP]
    + ["sequence_parallel", "global_batch_size"]
)
"""The fields that this module answers for, beside those in `LEAST`."""
