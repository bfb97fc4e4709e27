"""Rotary settings under which another model trains than the one described."""

import math

from moeconf.config.subject import Subject
from moeconf.model.own_layers import is_replaced
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning
from moeconf.rules.launch.examples import MLA
from moeconf.rules.launch.ignored import unset

POSITIONS, FACTOR = "position_embedding_type", "rotary_scaling_factor"
_ONLY_FOR_YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale")


def _has_plain_latent_rope(c: Subject) -> bool:
    plain = c.rope_type == "rope" and c.multi_latent_attention
    return plain and c.experimental_attention_variant != "dsv4_hybrid"


def _unread(c: Subject, fields: tuple[str, ...], switch: str, because: str) -> Problems:
    if idle := {name: old for name, old in unset(c, fields).items() if name not in c.defaulted}:
        yield Problem(
            f"{because}, so nothing reads {', '.join(idle)}", (*idle, switch), fixes=[idle]
        )


@launch_warning(
    "ROP501",
    hint="Set rotary_scaling_factor: 1.0, or rope_type: yarn if the model uses YaRN.",
    bad={**MLA, "rope_type": "rope", "mscale_all_dim": 1.0},
    fix={FACTOR: 1.0},
    scope="mla",
    covers=("ROP502",),
)
def plain_rope_keeps_the_yarn_scale(c: Subject) -> Problems:
    """Multi-latent attention scales its logits by YaRN's correction whatever rope_type says. The
    correction grows with rotary_scaling_factor, which is 40 by default."""
    if _has_plain_latent_rope(c) and c.mscale_all_dim and c.rotary_scaling_factor > 1:
        scale = 1 + 0.1 * c.mscale_all_dim * math.log(c.rotary_scaling_factor)
        yield Problem(
            f"rope_type is rope, but {FACTOR} {c.rotary_scaling_factor:g} and mscale_all_dim "
            f"{c.mscale_all_dim:g} still multiply the attention logits by {scale * scale:.3g}",
            (FACTOR, "mscale_all_dim", "rope_type"),
        )


@launch_warning(
    "ROP502",
    hint="Change rope_type, or remove the setting.",
    bad={**MLA, "rope_type": "rope", FACTOR: 4},
    good={"rope_type": "yarn"},
    scope="mla",
)
def latent_rope_ignores_a_setting(c: Subject) -> Problems:
    """In multi-latent attention, plain RoPE reads none of YaRN's settings, so the context is not
    stretched. YaRN in turn rotates all of qk_pos_emb_head_dim, whatever rotary_percent says."""
    if _has_plain_latent_rope(c):
        fields = _ONLY_FOR_YARN if c.rotary_scaling_factor == 1 else (FACTOR, *_ONLY_FOR_YARN)
        yield from _unread(c, fields, "rope_type", "rope_type is rope")
    elif c.rope_type == "yarn" and c.multi_latent_attention:
        yield from _unread(c, ("rotary_percent",), "rope_type", "rope_type is yarn")


@launch_warning(
    "ROP503",
    hint="Set position_embedding_type to the kind that reads it, or remove the setting.",
    bad={POSITIONS: "learned_absolute", "rotary_base": 1000000},
    good={POSITIONS: "rope"},
)
def positions_ignore_a_rotary_setting(c: Subject) -> Problems:
    """Only position_embedding_type turns rotary embeddings on, and on Megatron's command line it
    defaults to learned_absolute. Only mrope reads mrope_section."""
    kind = c.position_embedding_type
    if kind in (None, "mrope") or c.multi_latent_attention:
        return
    fields: tuple[str, ...] = ("mrope_section",)
    if kind not in ("rope", "yarn"):
        fields += ("rotary_base", "rotary_percent", "rotary_interleaved", "no_rope_freq")
    yield from _unread(c, fields, POSITIONS, f"{POSITIONS} is {kind}")


def _misfit_sections(c: Subject, sections: list[int]) -> Problems:
    pairs, total = (int(c.kv_channels * c.rotary_percent) + 1) // 2, sum(sections)
    if total == pairs:
        return
    scaled = [size * pairs // (total or 1) for size in sections[1:]]
    yield Problem(
        f"mrope_section adds up to {total}, but kv_channels {c.kv_channels} x rotary_percent "
        f"{c.rotary_percent:g} makes {pairs} pairs of rotary channels",
        ("mrope_section", "kv_channels", "rotary_percent"),
        fixes=[{"mrope_section": [pairs - sum(scaled), *scaled]}],
    )


def _builds_stock_mrope(c: Subject) -> bool:
    is_mrope = c.position_embedding_type == "mrope"
    return is_mrope and not (c.is_hybrid_model or is_replaced(c, "positions"))


@launch_error(
    "ROP504",
    hint="Make the sections add up to half of a head's rotary channels.",
    bad={POSITIONS: "mrope", "mrope_section": [16, 24, 24]},
    good={"kv_channels": 128},
)
def mrope_sections_do_not_add_up(c: Subject) -> Problems:
    """Multimodal RoPE deals a head's rotary frequencies out to time, height and width. The first
    forward pass raises unless the sections cover them exactly."""
    if (sections := c.mrope_section) and _builds_stock_mrope(c) and not c.multi_latent_attention:
        yield from _misfit_sections(c, sections)


@launch_warning(
    "ROP505",
    hint="Make the sections add up to half of a head's rotary channels.",
    bad={"mrope_section": [16, 24, 24]},
    good={"kv_channels": 128},
)
def mrope_sections_may_not_add_up(c: Subject) -> Problems:
    """This is ROP504 where the rotary embedding may be the trainer's own, which can take sections
    that do not fit and give the channels to the wrong axes."""
    if not (sections := c.mrope_section) or c.multi_latent_attention:
        return
    if c.position_embedding_type in (None, "mrope") and not _builds_stock_mrope(c):
        yield from _misfit_sections(c, sections)
