"""The pooled and the simplified indexer of sparse attention, and the kernels that save memory."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problems,
    megatron_error,
)
from moeconf.rules.megatron.examples import (
    DSA,
)
from moeconf.rules.megatron.findings import (
    SET,
    clash,
    multiple_of,
    needs,
    turned_on,
)

_VARIANT = "experimental_attention_variant"
_SIMPLIFIED = DSA | {
    "multi_latent_attention": False,
    "num_query_groups": 1,
    "dsa_indexer_mode": "simplified",
    "is_hybrid_model": True,
    "dsa_indexer_n_heads": 1,
    "dsa_indexer_loss_coeff": 0.01,
}
_MIN_MEMORY = ("min-memory-triton", "min-memory-torch")


def _is_dsa(c: Subject) -> bool:
    return c.experimental_attention_variant == "dsa"


@megatron_error(
    "VAR027",
    hint="Make dsa_indexer_topk a multiple of dsa_indexer_kpool.",
    bad=DSA | {"dsa_indexer_kpool": 3},
    good={"dsa_indexer_kpool": 4},
    since="0.21",
)
def indexer_picks_whole_pools(c: Subject) -> Problems:
    """An indexer that pools keys picks whole pools."""
    if c.dsa_indexer_kpool > 1 and _is_dsa(c):
        if c.dsa_indexer_topk is None:
            yield from needs(c, "dsa_indexer_kpool", dsa_indexer_topk=SET)
        else:
            yield from multiple_of(c, "dsa_indexer_topk", "dsa_indexer_kpool")


@megatron_error(
    "VAR028",
    hint="Unset dsa_indexer_loss_coeff, or set dsa_indexer_kpool: 1.",
    bad=DSA | {"dsa_indexer_kpool": 4, "dsa_indexer_loss_coeff": 0.01},
    good={"dsa_indexer_loss_coeff": None},
    since="0.21",
)
def pooled_indexer_has_no_loss(c: Subject) -> Problems:
    """The indexer's loss compares scores token by token, and a pooled indexer has none."""
    if c.dsa_indexer_kpool > 1 and _is_dsa(c) and c.dsa_indexer_loss_coeff:
        yield clash(c, "dsa_indexer_loss_coeff", "dsa_indexer_kpool")


@megatron_error(
    "VAR029",
    hint="Use the variant dsa with dsa_indexer_mode: simplified, or drop the setting.",
    bad=DSA | {"dsa_reset_indexer_on_load": True},
    good={"dsa_reset_indexer_on_load": False},
    since="0.21",
)
def indexer_options_need_the_simplified_indexer(c: Subject) -> Problems:
    """The simplified indexer is part of dsa, and only it can be warmed up beside dense attention or
    reset on loading."""
    if options := turned_on(c, "dsa_fwd_use_dense_attn", "dsa_reset_indexer_on_load"):
        yield from needs(
            c, *options, experimental_attention_variant="dsa", dsa_indexer_mode="simplified"
        )
    elif c.dsa_indexer_mode == "simplified":
        yield from needs(c, "dsa_indexer_mode", experimental_attention_variant="dsa")


@megatron_error(
    "VAR030",
    hint="Give the fields named the values shown.",
    bad=_SIMPLIFIED | {"num_query_groups": 2},
    good={"num_query_groups": 1},
    since="0.21",
)
def simplified_indexer_follows_one_key_head(c: Subject) -> Problems:
    """The simplified indexer has one head, for ordinary attention with a single key and value head.
    It has no context parallelism, and no TileLang or cuDNN kernels."""
    if c.dsa_indexer_mode == "simplified" and _is_dsa(c):
        yield from needs(
            c,
            "dsa_indexer_mode",
            multi_latent_attention=False,
            num_query_groups=1,
            dsa_indexer_n_heads=1,
            dsa_indexer_topk=SET,
            context_parallel_size=1,
            dsa_kernel_backend=_MIN_MEMORY
            if c.dsa_fwd_use_dense_attn
            else (*_MIN_MEMORY, "reference"),
        )


@megatron_error(
    "VAR031",
    hint="Set dsa_indexer_loss_coeff above 0, or dsa_kernel_backend: reference.",
    bad=_SIMPLIFIED | {"dsa_indexer_loss_coeff": None},
    good={"dsa_indexer_loss_coeff": 0.01},
    since="0.21",
)
def min_memory_kernels_train_the_indexer(c: Subject) -> Problems:
    """The min-memory kernels, which are the simplified indexer's default, always compute its loss:
    over all tokens beside dense attention. They rotate a standard indexer's activations."""
    if c.dsa_kernel_backend in _MIN_MEMORY and _is_dsa(c):
        if not c.dsa_indexer_loss_coeff:
            yield f"dsa_kernel_backend={c.dsa_kernel_backend} needs dsa_indexer_loss_coeff above 0"
        if c.dsa_fwd_use_dense_attn:
            yield from needs(c, "dsa_fwd_use_dense_attn", dsa_indexer_use_sparse_loss=False)
        if c.dsa_indexer_mode == "standard":
            yield from needs(c, "dsa_kernel_backend", dsa_indexer_rotate_activation=True)
