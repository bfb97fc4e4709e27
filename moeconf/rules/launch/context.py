"""Context parallelism against the attention that has to carry it out."""

import itertools
import math
from collections.abc import Iterator

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.attention import engine_attention, exchange_in_effect, uses_engine_attention
from moeconf.model.grids import batch_shards
from moeconf.model.layers import is_plain_stack
from moeconf.rules.declare import Problem, Problems, launch_error, stack_error
from moeconf.rules.edits import CP, TP, changes, dividing
from moeconf.rules.launch.examples import BF16, TENSOR_PARALLEL

COMM, LEVELS = "cp_comm_type", "hierarchical_context_parallel_sizes"
_KERNEL_RULES = ("KRN503", "KRN504")


def _exchanges(c: Subject) -> set[str]:
    """The ways in which Transformer Engine's attention is asked to exchange keys and values."""
    if c.context_parallel_size == 1:
        return set()
    return {layer.exchange for layer in engine_attention(c) if layer.exchange}


def exchange_by(c: Subject, *kinds: str) -> Iterator[Edit]:
    for kind in kinds:
        yield {COMM: kind} | changes(c, {LEVELS: None})


def _kv_heads(c: Subject) -> tuple[str, int]:
    """The field that counts them, and how many TP leaves on a rank."""
    field = "num_attention_heads" if c.multi_latent_attention else "num_query_groups"
    return field, max(1, getattr(c, field) // c.tensor_model_parallel_size)


def narrower_all_to_all(c: Subject) -> Iterator[Edit]:
    """The all-to-all exchange, on few enough CP ranks to split the KV heads."""
    for fewer in dividing(c, CP, _kv_heads(c)[1]):
        if fewer[CP] > 1:
            yield {**fewer, COMM: "a2a"} | changes(c, {LEVELS: None})


@stack_error(
    "CTX501",
    hint="Use Transformer Engine's flash or fused attention, or set context_parallel_size: 1.",
    bad={CP: 2, "transformer_impl": "local"},
    good={"transformer_impl": "transformer_engine"},
    covers=_KERNEL_RULES,
)
def attention_has_no_context_parallelism(c: Subject) -> Problems:
    """Only Transformer Engine's flash and fused kernels attend over a split sequence."""
    if c.context_parallel_size == 1:
        return
    needs = f"CP {c.context_parallel_size} needs Transformer Engine's flash or fused attention"
    if c.transformer_impl == "local" and not c.is_hybrid_model:
        edit = {"transformer_impl": "transformer_engine"}
        if c.attention_backend in ("local", "unfused"):
            edit["attention_backend"] = "auto"
        message = f"{needs}, but transformer_impl is local"
        yield Problem(message, (CP, "transformer_impl"), fixes=[edit])
    elif c.attention_backend == "unfused" and uses_engine_attention(c):
        message = f"{needs}, but attention_backend is unfused"
        yield Problem(message, (CP, "attention_backend"), fixes=[{"attention_backend": "auto"}])


def _two_levels(c: Subject, inner: int) -> Iterator[Edit]:
    ranks = c.context_parallel_size
    for size in dict.fromkeys(math.gcd(ranks, wanted) for wanted in (inner, 8, 4, 2)):
        yield {LEVELS: [size, ranks // size]}


@launch_error(
    "CTX502",
    hint="Give sizes whose product is context_parallel_size, or unset them.",
    bad={CP: 8, COMM: "a2a+p2p", LEVELS: [2, 2]},
    good={LEVELS: [2, 4]},
    scope="parallel",
    topic="sizes",
)
def levels_do_not_multiply_to_cp(c: Subject) -> Problems:
    """The levels of hierarchical context parallelism factor the CP group. Process-group set-up
    checks that with a bare assertion, whichever exchange is used."""
    levels, ranks = c.hierarchical_context_parallel_sizes, c.context_parallel_size
    # Levels of 2 or more pass any CP within as many steps as it has bits.
    larger = (size for size in levels or () if size > 1)
    if levels and math.prod(itertools.islice(larger, ranks.bit_length() + 1)) != ranks:
        shown = " x ".join(map(str, levels[:8])) + (" x ..." if len(levels) > 8 else "")
        fixes = _two_levels(c, levels[0]) if ranks > 1 else [{LEVELS: None}]
        yield Problem(f"{LEVELS} multiply as {shown}, not to CP {ranks}", (LEVELS, CP), fixes=fixes)


@stack_error(
    "CTX503",
    hint="Give two sizes, the all-to-all level first, or set cp_comm_type: p2p.",
    bad={CP: 8, COMM: "a2a+p2p"},
    good={LEVELS: [2, 4]},
)
def hierarchical_exchange_needs_two_levels(c: Subject) -> Problems:
    """The a2a+p2p exchange runs all-to-all within the first level and a ring across the second."""
    if "a2a+p2p" in _exchanges(c) and len(c.hierarchical_context_parallel_sizes or ()) != 2:
        fixes = itertools.chain(_two_levels(c, 8), exchange_by(c, "p2p"))
        yield Problem(f"{COMM} a2a+p2p needs two {LEVELS}", (LEVELS, COMM), fixes=fixes)


@stack_error(
    "CTX504",
    hint="Set cp_comm_type: p2p, which splits no heads, or lower TP or CP.",
    bad={**TENSOR_PARALLEL, CP: 4, COMM: "a2a", "num_query_groups": 8},
    good={COMM: "p2p"},
    topic="sizes",
)
def heads_do_not_split_over_cp(c: Subject) -> Problems:
    """The all-to-all exchange trades positions for heads, so the KV heads that TP leaves on a rank
    must split again among the ranks of the exchange."""
    kinds = _exchanges(c)
    if "a2a" in kinds:
        ranks, field = c.context_parallel_size, CP
    elif "a2a+p2p" in kinds and c.hierarchical_context_parallel_sizes:
        ranks, field = c.hierarchical_context_parallel_sizes[0], LEVELS
    else:
        return
    heads_field, local = _kv_heads(c)
    heads, by_tp = getattr(c, heads_field), c.tensor_model_parallel_size
    if local % ranks:
        others = dividing(c, CP, local) if field == CP else _two_levels(c, local)
        yield Problem(
            f"TP {by_tp} leaves a rank {local} of the {heads} KV heads, "
            f"which an all-to-all cannot split over {ranks} CP ranks",
            (COMM, field, heads_field, TP),
            fixes=itertools.chain(exchange_by(c, "p2p", "all_gather"), others),
        )


@stack_error(
    "CTX505",
    hint="Set cp_comm_type to a2a or all_gather.",
    bad={CP: 2, "window_size": [127, 0]},
    good={COMM: "a2a"},
    covers=_KERNEL_RULES,
)
def window_cannot_use_a_ring(c: Subject) -> Problems:
    """Transformer Engine's ring exchange, the default, has no sliding-window attention."""
    if not c.window_size or c.context_parallel_size == 1:
        return
    windowed = (layer.exchange for layer in engine_attention(c) if layer.windowed)
    if rings := [kind for kind in windowed if exchange_in_effect(c, kind) in ("p2p", "a2a+p2p")]:
        message = f"sliding-window attention cannot run under CP with {COMM} {rings[0]}"
        fixes = itertools.chain(exchange_by(c, "a2a", "all_gather"), narrower_all_to_all(c))
        yield Problem(message, (COMM, "window_size", CP), fixes=fixes)


@stack_error(
    "CTX506",
    hint="Spell it all_gather.",
    bad={CP: 2, COMM: "allgather"},
    fix={COMM: "all_gather"},
)
def exchange_is_misspelt(c: Subject) -> Problems:
    """Sparse attention takes both spellings of all_gather, but Transformer Engine only one."""
    if "allgather" in _exchanges(c):
        yield Problem(f"Transformer Engine knows no {COMM} allgather", (COMM,))


@launch_error(
    "CTX507",
    hint="Give one cp_comm_type for all layers.",
    bad={CP: 2, COMM: ["p2p"] * 8},
    good={COMM: "p2p"},
    until="0.16",
)
def exchanges_cannot_be_listed(c: Subject) -> Problems:
    """The list must have an entry for each layer, but layers count from 1 when they look
    themselves up in it. The last one falls off the end."""
    kinds = c.cp_comm_type
    if isinstance(kinds, list) and c.context_parallel_size > 1 and is_plain_stack(c):
        fixes = ({COMM: kind} for kind in dict.fromkeys(kinds))
        yield Problem(f"{COMM} cannot be a list", (COMM, CP), fixes=fixes)


@launch_error(
    "CTX508",
    hint="Set attention_cp_layout: zigzag, or build a hybrid model (is_hybrid_model).",
    bad={CP: 2, COMM: "all_gather", "attention_cp_layout": "contiguous"},
    fix={"attention_cp_layout": "zigzag"},
    since="0.21",
)
def contiguous_layout_needs_a_hybrid_model(c: Subject) -> Problems:
    """Only the hybrid model can give attention one contiguous piece of a sequence on each rank.
    The GPT model refuses the layout when it is built."""
    if c.attention_cp_layout != "contiguous" or c.context_parallel_size == 1 or c.is_hybrid_model:
        return
    # The constructor refuses it for packed sequences, except with dsv4_hybrid.
    if c.sequence_packing_scheduler is None or c.experimental_attention_variant == "dsv4_hybrid":
        yield "a GPT model cannot use attention_cp_layout: contiguous under context parallelism"


@stack_error(
    "CTX509",
    hint="Change the setting named, or set context_parallel_size: 1.",
    bad={
        **BF16,
        CP: 2,
        COMM: "all_gather",
        "batch_invariant_mode": True,
        "attention_backend": "flash",
        "attention_dropout": 0.0,
        "flash_attention_version": 3,
    },
    good={"flash_attention_version": 4},
    since="0.21",
)
def batch_invariant_exchange_is_restricted(c: Subject) -> Problems:
    """Batch-invariant attention over a split sequence exists only for FlashAttention 4, with a
    plain softmax whose largest logit nobody asks for."""
    if not c.batch_invariant_mode or not _exchanges(c):
        return
    for field, needed in (
        ("flash_attention_version", 4),
        ("softmax_type", "vanilla"),
        ("qk_clip", False),
        ("log_max_attention_logit", False),
    ):
        if getattr(c, field) != needed:
            message = f"under CP, batch_invariant_mode needs {field}: {str(needed).lower()}"
            yield Problem(message, (field, "batch_invariant_mode", CP), fixes=[{field: needed}])


@launch_error(
    "CTX510",
    hint="Pick a power of two that divides DP x CP, or DP x CP itself.",
    bad={
        "dynamic_context_parallel": True,
        "calculate_per_token_loss": True,
        "max_seqlen_per_dp_cp_rank": 4096,
        "min_dynamic_context_parallel_size": 3,
    },
    good={"min_dynamic_context_parallel_size": 2},
    env={"gpus": 12},
)
def smallest_dynamic_group_is_not_built(c: Subject) -> Problems:
    """Dynamic context parallelism has a group for each power of two that divides DP x CP, and one
    of all those ranks. Process-group set-up needs the smallest size to be among them."""
    field, size = "min_dynamic_context_parallel_size", c.min_dynamic_context_parallel_size
    if not c.dynamic_context_parallel or size <= 1 or c.gtp_weight_remat_size > 1:
        return
    ranks = batch_shards(c, c.gpus) * c.context_parallel_size
    if size != ranks and (ranks % size or size.bit_count() > 1):
        yield Problem(
            f"{field} is {size}, but DP x CP = {ranks} ranks form no groups of that size",
            (field, "gpus"),
            fixes=[{field: math.gcd(ranks, 1 << size.bit_length() - 1)}],
        )
