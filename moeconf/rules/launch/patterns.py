"""Settings that hold one entry for each layer."""

from collections.abc import Iterator

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.layers import LINEAR_ATTENTION, has_experts, is_plain_stack
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning
from moeconf.rules.launch.examples import GDN, MOE

_LONGEST_FIX = 1024


def _wrong_length(field: str, pattern: list[int], layers: int) -> Problem:
    message = f"{field} has {len(pattern)} entries, but num_layers is {layers}"
    return Problem(message, (field, "num_layers"), fixes=_refitted(field, pattern, layers))


def _refitted(field: str, pattern: list[int], layers: int) -> Iterator[Edit]:
    """Cut the pattern or carry it on: its last run if that is long, and otherwise its cycle."""
    if not pattern or max(layers, len(pattern)) > _LONGEST_FIX:
        return
    period = next(n for n in range(1, len(pattern) + 1) if pattern[n:] == pattern[:-n])
    if period * 2 > len(pattern) > 2 and pattern[-3:] == pattern[-1:] * 3:
        yield {field: (pattern + pattern[-1:] * layers)[:layers]}
    else:
        cycle = pattern[:period] if period * 2 <= len(pattern) else pattern
        yield {field: (cycle * layers)[:layers]}


def _not_a_flag(field: str, pattern: list[int]) -> Problems:
    if max(pattern, default=0) > 1:
        index = next(index for index, entry in enumerate(pattern) if entry > 1)
        clipped = {field: [min(entry, 1) for entry in pattern]}
        fixes = [clipped] if len(pattern) <= _LONGEST_FIX else []
        yield Problem(f"{field}[{index}] is {pattern[index]}, not 0 or 1", (field,), fixes=fixes)


@launch_error(
    "MOE501",
    hint="Give one 0 (dense) or 1 (MoE) for each layer, or a number n for experts in every nth.",
    bad={**MOE, "moe_layer_freq": [0, 1, 1, 1]},
    good={"moe_layer_freq": [0, 1, 1, 1, 1, 1, 1, 1]},
    spoils=("moe_layer_freq",),
    topic="sizes",
)
def moe_pattern_is_unusable(c: Subject) -> Problems:
    """The layer specs are built from a list with a 0 or 1 for each layer, MTP layers not counted,
    or from a period that layer numbers are divided by."""
    freq = c.moe_layer_freq
    if freq == 1 or c.num_moe_experts is None or not is_plain_stack(c):
        return
    if freq == 0:
        message = "moe_layer_freq is 0, and layer numbers cannot be divided by it"
        yield Problem(message, ("moe_layer_freq",), fixes=[{"moe_layer_freq": 1}])
    elif isinstance(freq, list) and len(freq) != c.num_layers:
        yield _wrong_length("moe_layer_freq", freq, c.num_layers)
    elif isinstance(freq, list):
        yield from _not_a_flag("moe_layer_freq", freq)


@launch_warning(
    "MOE502",
    hint="Put a 1 in moe_layer_freq for each MoE layer, or remove num_moe_experts.",
    bad={**MOE, "moe_layer_freq": [0] * 8},
    good={"moe_layer_freq": 1},
)
def no_layer_has_experts(c: Subject) -> Problems:
    """A pattern of zeros builds a dense model, whatever the number of experts."""
    if c.num_moe_experts is not None and not has_experts(c):
        message = (
            f"moe_layer_freq is all zeros, so none of the {c.num_moe_experts} experts is built"
        )
        yield Problem(message, ("moe_layer_freq", "num_moe_experts"))


@launch_error(
    "ATT501",
    hint="Give one entry for each layer, or a number n for full attention in every nth.",
    bad={"window_size": [127, 0], "window_attn_skip_freq": [1, 0]},
    good={"window_attn_skip_freq": 2},
)
def window_pattern_is_too_short(c: Subject) -> Problems:
    """Each layer looks itself up in the list, which is not repeated."""
    freq = c.window_attn_skip_freq
    if isinstance(freq, list) and c.window_size and len(freq) < c.num_layers and is_plain_stack(c):
        yield _wrong_length("window_attn_skip_freq", freq, c.num_layers)


@launch_error(
    "ATT502",
    hint="Give a 1 (linear) or 0 (softmax) for each layer, or n for softmax in every nth.",
    bad={**GDN, "linear_attention_freq": [1, 1, 1, 0]},
    good={"linear_attention_freq": 4},
    spoils=("linear_attention_freq",),
)
def linear_attention_pattern_is_unusable(c: Subject) -> Problems:
    """A model with linear attention must say, for exactly its layers, which of them use it."""
    variant = c.experimental_attention_variant
    if variant not in LINEAR_ATTENTION or not is_plain_stack(c):
        return
    freq = c.linear_attention_freq
    if freq is None and variant == "gdn2":  # for gdn, Megatron's constructor objects
        fields = ("linear_attention_freq", "experimental_attention_variant")
        yield Problem("gdn2 attention needs linear_attention_freq", fields)
    elif isinstance(freq, list) and len(freq) != c.num_layers:
        yield _wrong_length("linear_attention_freq", freq, c.num_layers)


@launch_warning(
    "ATT503",
    hint="Write a 0 or a 1 for each layer; a period is a single number, not a list.",
    bad={"no_rope_freq": [0, 0, 0, 4, 0, 0, 0, 4]},
    good={"no_rope_freq": 4},
)
def attention_pattern_is_odd(c: Subject) -> Problems:
    """Megatron takes any number in these lists for a yes or a no, and never reaches entries past
    the last layer. Either suggests a pattern that was written for something else."""
    for field in ("window_attn_skip_freq", "linear_attention_freq", "no_rope_freq"):
        if isinstance(pattern := getattr(c, field), list):
            yield from _not_a_flag(field, pattern)
    freq = c.window_attn_skip_freq
    if isinstance(freq, list) and len(freq) > c.num_layers + (c.mtp_num_layers or 0):
        yield _wrong_length("window_attn_skip_freq", freq, c.num_layers)
