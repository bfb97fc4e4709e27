"""Experts and widths against the ranks that share them out."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.layers import dense_layers, has_experts, is_plain_stack, qkv_width
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning
from moeconf.rules.edits import ETP, TP, dividing, resized, rounded
from moeconf.rules.launch.examples import MOE, SWIGLU, TENSOR_PARALLEL
from moeconf.rules.launch.grids import tensor_parallel_of_experts


class Width(NamedTuple):
    """A dimension of a weight matrix, and the parallel size that splits it, if any does."""

    size: int
    field: str
    split_by: str | None = TP
    label: str | None = None
    """What to call it, where it is not the field's own value."""

    def ranks(self, c: Subject) -> int:
        return getattr(c, self.split_by) if self.split_by else 1

    def __str__(self) -> str:
        return f"{self.label or self.field} {self.size}"

    def misfit(self, c: Subject, step: int = 1) -> tuple[str, tuple[str, ...], Iterator[Edit]]:
        """What splits it, the fields involved, and edits that make shards multiples of `step`."""
        padded = rounded(self.field, self.size, self.ranks(c) * step, "up")
        fixes: Iterator[Edit] = iter([] if self.label else padded)
        if self.split_by is None:
            return "", (self.field,), fixes
        by_tp = f"TP {self.ranks(c)}", (TP,)
        name, setters = tensor_parallel_of_experts(c) if self.split_by == ETP else by_tp
        fewer = resized(c, self.split_by, lambda ranks: self.size % (ranks * step) == 0)
        return name, (self.field, *setters), itertools.chain(fewer, fixes)


def mlp_widths(c: Subject, dense: bool) -> Iterator[Width]:
    """The inner widths of the experts and, if `dense`, of the dense layers."""
    if dense:
        yield Width(c.ffn_hidden_size, "ffn_hidden_size")
    if has_experts(c):
        yield Width(c.moe_ffn_hidden_size or 0, "moe_ffn_hidden_size", ETP)
        if shared := c.moe_shared_expert_intermediate_size:
            yield Width(shared, "moe_shared_expert_intermediate_size")


def projection_widths(c: Subject) -> Iterator[Width]:
    """The widths of the projections in attention and MTP."""
    if not c.multi_latent_attention:
        yield Width(qkv_width(c), "kv_channels", label="the QKV projection's width")
        output = c.num_attention_heads * c.kv_channels
        yield Width(output, "kv_channels", label="the attention output's width")
    elif c.mla and c.experimental_attention_variant is None:
        split_by = TP if c.mla_down_proj_fusion else None
        if c.q_lora_rank:
            yield Width(c.q_lora_rank, "q_lora_rank", split_by)
        latent = c.kv_lora_rank + c.qk_pos_emb_head_dim
        yield Width(latent, "kv_lora_rank", split_by, "kv_lora_rank + qk_pos_emb_head_dim =")
    if c.mtp_num_layers:
        yield Width(c.hidden_size, "hidden_size", label="the MTP projection's width")


def _unsplittable(c: Subject, widths: Iterator[Width]) -> Problems:
    for width in widths:
        if width.size % width.ranks(c):
            ranks, fields, fixes = width.misfit(c)
            yield Problem(f"{width} does not split over {ranks}", fields, fixes=fixes)


@launch_error(
    "PAR504",
    hint="Pick a tensor-parallel size that divides the width.",
    bad={**MOE, **TENSOR_PARALLEL, "moe_ffn_hidden_size": 510},
    good={ETP: 1},
)
def mlp_does_not_split(c: Subject) -> Problems:
    """Tensor parallelism gives each rank an equal slice of an MLP's inner width. TP splits dense
    layers and the shared expert; ETP splits the routed experts."""
    if c.tensor_model_parallel_size * c.expert_tensor_parallel_size > 1:
        uneven = c.ffn_hidden_size % c.tensor_model_parallel_size > 0
        dense = uneven and is_plain_stack(c) and bool(dense_layers(c))
        yield from _unsplittable(c, mlp_widths(c, dense))


@launch_error(
    "PAR505",
    hint="Pick a tensor_model_parallel_size that divides the width.",
    bad={TP: 8, "num_query_groups": 1, "kv_channels": 66},
    good={TP: 4},
)
def projection_does_not_split(c: Subject) -> Problems:
    """Whole heads are not all that TP deals out: with fewer KV groups than ranks it cuts through
    them, and it also splits the MTP projection and, under mla_down_proj_fusion, the latents."""
    ranks = c.tensor_model_parallel_size
    if ranks == 1 or c.num_attention_heads % ranks:  # Megatron's constructor refuses that
        return
    if c.num_query_groups % ranks == 0 or ranks % c.num_query_groups == 0:
        yield from _unsplittable(c, projection_widths(c))


@launch_warning(
    "PAR506",
    hint="Pad vocab_size to a multiple of TP, and the checkpoint's embedding with it.",
    bad={**TENSOR_PARALLEL, "vocab_size": 50257},
    good={"vocab_size": 50304},
)
def vocabulary_does_not_split(c: Subject) -> Problems:
    """TP splits the embedding by rows. A launcher either pads the vocabulary, which gives the
    embedding another shape than the checkpoint's, or fails while building it."""
    ranks = c.tensor_model_parallel_size
    if ranks > 1 and c.vocab_size and c.vocab_size % ranks and not c.make_vocab_size_divisible_by:
        message = f"vocab_size {c.vocab_size} does not split over TP {ranks}"
        padded = rounded("vocab_size", c.vocab_size, 128 * ranks, "up")
        yield Problem(message, ("vocab_size", TP), fixes=padded)


@launch_error(
    "MOE504",
    hint="Pick an interleave size that divides each rank's slice of an expert.",
    bad={**MOE, **SWIGLU, "moe_grouped_gemm": True, "moe_mlp_glu_interleave_size": 48},
    good={"moe_mlp_glu_interleave_size": 32},
    topic="sizes",
)
def interleaved_blocks_do_not_tile(c: Subject) -> Problems:
    """Grouped experts can alternate blocks of gate and linear columns, but only whole blocks."""
    block = c.moe_mlp_glu_interleave_size
    if block and c.gated_linear_unit and c.moe_grouped_gemm and c.transformer_impl != "local":
        shard, uneven = divmod(c.moe_ffn_hidden_size or 0, c.expert_tensor_parallel_size)
        if shard % block and not uneven:
            yield Problem(
                f"blocks of {block} do not tile the {shard} columns of an expert on one rank",
                ("moe_mlp_glu_interleave_size", "moe_ffn_hidden_size", ETP),
                fixes=dividing(c, "moe_mlp_glu_interleave_size", shard),
            )


@launch_warning(
    "ATT504",
    hint="Set kv_channels to the size of a head.",
    bad={"num_attention_heads": 12},
    good={"kv_channels": 128},
)
def head_size_is_rounded_down(c: Subject) -> Problems:
    """Left unset, the head size is hidden_size over the heads, rounded down without a word."""
    if c.given.kv_channels is None and not c.multi_latent_attention:
        size, left_over = divmod(c.hidden_size, c.num_attention_heads)
        if size and left_over:
            yield Problem(
                f"hidden_size {c.hidden_size} is no multiple of {c.num_attention_heads} heads, "
                f"so the head size is rounded down to {size}",
                ("num_attention_heads", "hidden_size", "kv_channels"),
            )
