"""Recompute and MTP layers, which the model checks when it is built or first run."""

import math

from moeconf.config.subject import Subject
from moeconf.model.layers import (
    dense_layers,
    has_experts,
    is_plain_stack,
    linear_attention_layers,
    stages,
)
from moeconf.model.own_layers import is_replaced
from moeconf.model.trainer_stack import BUILT_BY_BRIDGE
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning

_UNIFORM = {"recompute_granularity": "full", "recompute_method": "uniform"}


def _uniform_step(c: Subject) -> int | None:
    uniform = c.recompute_granularity == "full" and c.recompute_method == "uniform"
    return c.recompute_num_layers if uniform and not c.forward_only else None


def _too_long_for_mtp(c: Subject, step: int) -> Problems:
    if step > 1 and c.mtp_num_layers:
        message = f"recompute_num_layers is {step}, but MTP layers are recomputed one at a time"
        yield Problem(message, ("recompute_num_layers", "mtp_num_layers"))


@launch_error(
    "REC501",
    hint="Set recompute_num_layers: 1.",
    bad={**_UNIFORM, "recompute_num_layers": 0},
    fix={"recompute_num_layers": 1},
)
def uniform_recompute_cannot_advance(c: Subject) -> Problems:
    """Uniform recompute walks through the layers in steps of recompute_num_layers. A step of zero
    never ends, and the MTP layers of a GPT model accept only a step of one."""
    step = _uniform_step(c)
    if step == 0:
        message = "recompute_num_layers is 0, so uniform recompute never ends"
        yield Problem(message, ("recompute_num_layers",))
    elif step and not c.is_hybrid_model:
        yield from _too_long_for_mtp(c, step)


@launch_warning(
    "REC502",
    hint="Say what to recompute or offload, or turn the switch off.",
    bad={**_UNIFORM, "recompute_method": "block", "recompute_num_layers": 0},
    good={"recompute_num_layers": 2},
)
def nothing_is_recomputed_or_offloaded(c: Subject) -> Problems:
    """These switches act on some layers or modules. With none named, they save nothing."""
    granularity = c.recompute_granularity
    if granularity == "full" and c.recompute_method == "block" and c.recompute_num_layers == 0:
        fields = ("recompute_num_layers", "recompute_granularity")
        yield Problem("block recompute covers 0 layers", fields)
    if granularity == "selective" and not c.recompute_modules:
        fields = ("recompute_modules", "recompute_granularity")
        yield Problem("recompute is selective, but recompute_modules is empty", fields)
    if c.cpu_offloading and c.cpu_offloading_num_layers == 0:
        fields = ("cpu_offloading_num_layers", "cpu_offloading")
        yield Problem("cpu_offloading is on, but cpu_offloading_num_layers is 0", fields)


@launch_warning(
    "REC503",
    hint="List only modules that the model has.",
    bad={"recompute_granularity": "selective", "recompute_modules": ["layernorm", "moe"]},
    good={"recompute_modules": ["layernorm", "mlp"]},
)
def recomputed_module_is_absent(c: Subject) -> Problems:
    """In recompute_modules, mlp stands for the dense layers' MLP and moe for the MoE layer. A name
    that matches nothing in the model saves no memory."""
    if c.recompute_granularity != "selective" or not is_plain_stack(c):
        return
    listed, routed = c.recompute_modules, has_experts(c)
    absent = {
        "moe": not routed,
        "moe_act": not routed and c.moe_grouped_gemm,  # without it, the constructor objects
        "shared_experts": not (routed and c.moe_shared_expert_intermediate_size),
        "mlp": "mlp" in listed and not dense_layers(c),
    }
    if idle := [name for name in listed if absent.get(name)]:
        message = f"recompute_modules lists {', '.join(idle)}, which this model does not have"
        yield Problem(message, ("recompute_modules",))


@launch_error(
    "REC504",
    hint="Pick a recompute_num_layers that divides the layers of every stage.",
    bad={**_UNIFORM, "recompute_num_layers": 3},
    good={"recompute_num_layers": 2},
    until="0.16",
)
def uniform_recompute_overruns_a_stage(c: Subject) -> Problems:
    """Uniform recompute takes whole steps of recompute_num_layers, so a shorter last step asks for
    layers that the stage does not have."""
    step = _uniform_step(c) or 1
    if step == 1 or c.mtp_num_layers or not is_plain_stack(c):
        return  # with MTP layers, REC501 asks for a step of one
    depths = [len(chunk.layers) for chunks in stages(c) for chunk in chunks]
    if depth := next((depth for depth in depths if depth % step), None):
        yield Problem(
            f"recompute_num_layers {step} does not divide the {depth} layers of a stage",
            ("recompute_num_layers", "recompute_method"),
            fixes=[{"recompute_num_layers": math.gcd(step, *depths)}],
        )


@launch_error(
    "REC505",
    hint="Set recompute_num_layers: 1.",
    bad={**_UNIFORM, "recompute_num_layers": 2, "mtp_num_layers": 1, "is_hybrid_model": True},
    fix={"recompute_num_layers": 1},
    since="0.17",
    until="0.19",
)
def hybrid_mtp_is_recomputed_singly(c: Subject) -> Problems:
    """The MTP layers of a hybrid model accept only a step of one, as a GPT model's do. Later
    releases leave their recompute to the stack inside them."""
    if c.is_hybrid_model and (step := _uniform_step(c)):
        yield from _too_long_for_mtp(c, step)


@launch_error(
    "MTP501",
    hint="Raise mtp_num_layers, or turn the setting off.",
    bad={"mtp_num_layers": 1, "mtp_hsm": True},
    good={"mtp_num_layers": 2},
)
def too_few_mtp_layers(c: Subject) -> Problems:
    """Mixing hidden states takes two MTP depths. Distilling into them takes one, and so does
    freezing the rest of the model. The model checks these when it is built."""
    for field, needed, off in (
        ("mtp_hsm", 2, False),
        ("freeze_base_model_for_mtp", 1, False),
        ("mtp_kl_loss_weight", 1, 0.0),
    ):
        # A hybrid model may take its MTP depth from its pattern.
        if getattr(c, field) and (c.mtp_num_layers or 0) < needed and not c.is_hybrid_model:
            message = f"{field} needs mtp_num_layers of {needed} or more, not {c.mtp_num_layers}"
            yield Problem(message, (field, "mtp_num_layers"), fixes=[{field: off}])


@launch_error(
    "MTP502",
    hint="Build a hybrid model (is_hybrid_model), or drop the MTP layers.",
    bad={"mtp_num_layers": 1, "enable_mhc_connections": True},
    good={"is_hybrid_model": True},
)
def mtp_cannot_read_hyper_connections(c: Subject) -> Problems:
    """Only the MTP layers of a hybrid model take the several residual streams as their input."""
    if c.enable_mhc_connections and c.mtp_num_layers and not c.is_hybrid_model:
        yield "a GPT model cannot have both hyper-connections and MTP layers"


@launch_error(
    "MTP503",
    hint="Give window_attn_skip_freq an entry for each MTP layer; no_rope_freq cannot have one.",
    bad={"mtp_num_layers": 1, "no_rope_freq": 4},
    good={"no_rope_freq": None},
    until="0.16",
)
def mtp_layers_overrun_a_pattern(c: Subject) -> Problems:
    """MTP layers are numbered on from the last layer, and look that number up in the patterns that
    have an entry for each layer."""
    extra = c.mtp_num_layers
    if not extra or not is_plain_stack(c):
        return
    if c.num_layers - 1 in linear_attention_layers(c):  # MTP copies the last layer
        return
    if c.no_rope_freq and not c.multi_latent_attention:
        message = "no_rope_freq has no entries for the MTP layers"
        yield Problem(message, ("no_rope_freq", "mtp_num_layers"))
    windows, needed = c.window_attn_skip_freq, c.num_layers + extra
    if c.window_size and isinstance(windows, list) and c.num_layers <= len(windows) < needed:
        yield Problem(
            f"window_attn_skip_freq has {len(windows)} entries, but with MTP there are "
            f"{needed} layers",
            ("window_attn_skip_freq", "mtp_num_layers"),
            fixes=[{"window_attn_skip_freq": (windows + windows[-1:] * extra)[:needed]}],
        )


@launch_error(
    "MTP504",
    hint="Recompute selectively, or set custom_layer_spec if your trainer has its own MTP layer.",
    bad={**_UNIFORM, "recompute_num_layers": 1, "mtp_num_layers": 1},
    fix={
        "recompute_granularity": "selective",
        "recompute_method": None,
        "recompute_num_layers": None,
    },
    since="0.18",
    until="0.18",
)
def mtp_layers_cannot_be_recomputed(c: Subject) -> Problems:
    """An MTP layer passes a padding mask to its own recompute function, which has no such
    argument. The first training step raises a TypeError, with either recompute method. Megatron
    Bridge patches this."""
    recomputed = c.recompute_granularity == "full" and c.mtp_num_layers and not c.forward_only
    if recomputed and not (is_replaced(c, "mtp") or BUILT_BY_BRIDGE in c.views):
        yield "full recompute cannot be used with MTP layers"
