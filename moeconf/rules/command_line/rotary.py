"""Rotary flags that reach no field of the config, or that the model never reads."""

from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages, flag_rule, listed
from moeconf.rules.declare import Problem

_YARN = ("rotary_scaling_factor", "mscale", "mscale_all_dim")
_ORDINARY_YARN = (
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_correction_range_round_to_int",
)


def _unread(a: Arguments, dests: tuple[str, ...], condition: str) -> Messages:
    defaults = a.table.defaults
    if idle := [dest for dest in dests if dest in a.written and a.flags_set(dest)]:
        yield Problem(
            f"nothing reads {listed(a.flags_set(*idle))} {condition}",
            tuple(idle),
            fixes=[{dest: defaults[dest] for dest in idle}],
            location=a.written[idle[0]].location,
        )


@flag_rule(
    "ROP510",
    "Add the flag that turns it on, or remove this one.",
    "--position-embedding-type rope --rope-scaling-factor 32",
    fix={"use_rope_scaling": True},
    severity="warning",
    origin="launch",
)
def rotary_flag_is_never_read(a: Arguments) -> Messages:
    """Megatron has three ways to stretch RoPE, each with flags of its own: Llama 3's scaling,
    interpolation and YaRN. A flag whose way is off leaves the context unstretched."""
    kind, latent = a.position_embedding, a.latent_attention
    llama, interpolation = (
        ("use_rope_scaling", "rope_scaling_factor"),
        "rotary_seq_len_interpolation_factor",
    )
    if latent:
        yield from _unread(a, (*llama, interpolation, *_ORDINARY_YARN), "in latent attention")
        # ROP502 cannot tell this value from the config's default.
        if a.rope_type == "rope" and a.rotary_scaling_factor == 40 and not a.mscale_all_dim:
            yield from _unread(a, _YARN[:1], "with --rope-type rope")
        return
    with_kind = f"with {kind} position embeddings"
    if kind != "rope":
        yield from _unread(a, llama, with_kind)
    elif a.hybrid:
        yield from _unread(a, llama, "in a hybrid model")
    elif not a.use_rope_scaling and a.flags_set("rope_scaling_factor"):
        yield Problem(
            "nothing reads --rope-scaling-factor without --use-rope-scaling",
            llama[::-1],
            location=a.written["rope_scaling_factor"].location,
        )
    if kind not in ("rope", "yarn", "mrope"):
        yield from _unread(a, (interpolation,), with_kind)
    if kind != "yarn":
        yield from _unread(a, (*_YARN, *_ORDINARY_YARN), with_kind)
    yield from _unread(a, ("original_max_position_embeddings",), "outside latent attention")


@flag_rule(
    "ROP511",
    "Use --position-embedding-type rope, and ask for YaRN with --rope-type yarn.",
    "--multi-latent-attention --position-embedding-type yarn",
    fix={"position_embedding_type": "rope"},
    origin="launch",
)
def latent_attention_has_its_own_yarn(a: Arguments) -> Messages:
    """With yarn position embeddings the GPT model looks for settings that Megatron fills in only
    for ordinary attention, and raises an AttributeError."""
    if a.position_embedding == "yarn" and a.latent_attention and not a.hybrid:
        yield "--position-embedding-type yarn cannot be used with multi-latent attention"
