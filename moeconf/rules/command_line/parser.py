"""Findings about single flags."""

from moeconf.rules.command_line.declare import Arguments, Messages, flag_rule
from moeconf.rules.files import declare

MISSPELT_FLAG = declare(
    "ARG001",
    "misspelt_flag",
    "Megatron's parser stops at a flag that it does not know, and takes no abbreviations.",
    "Correct the flag.",
)
FOREIGN_FLAG = declare(
    "ARG002",
    "foreign_flag",
    "Megatron's parser stops at a flag that neither it nor the training script declares.",
    "Remove it. If your training script adds this flag, pass --ignore ARG002.",
    origin="launch",
)
BAD_VALUE = declare(
    "ARG003",
    "bad_flag_value",
    "Megatron's parser stops at a value of the wrong type, number or choice.",
    "Correct the value. A switch stands alone, or is `true` or `false` in YAML.",
)
BAD_VALUE_ELSEWHERE = declare(
    "ARG004",
    "bad_value_outside_the_model",
    "The parser of 0.20.1 refuses this value, but the flag has no bearing on the model or its "
    "layout. Most such values belong to another release.",
    "megatron-core 0.20.1 will stop here: correct the value, unless you run another release.",
    origin="megatron",
    severity="warning",
)
UNSET_VARIABLE = declare(
    "ARG005",
    "unset_variable",
    "A flag that defines the model or its layout cannot be checked until its variable is set.",
    "Give the variable with --var NAME=VALUE, or export it.",
)
REPEATED_FLAG = declare(
    "ARG006",
    "repeated_flag",
    "Of two values for one flag, Megatron takes the last and drops the first in silence.",
    "Remove the one that you do not mean.",
    severity="warning",
)
STRAY_FLAG = declare(
    "ARG007",
    "flag_outside_model_args",
    "A launcher passes on only the keys below MODEL_ARGS.",
    "Indent it below MODEL_ARGS.",
    severity="warning",
)

_SUCCESSORS = {
    "batch_size": "--micro-batch-size",
    "warmup": "--lr-warmup-fraction",
    "model_parallel_size": "--tensor-model-parallel-size",
    "checkpoint_activations": "--recompute-granularity",
}


@flag_rule("ARG008", "Use the flag that replaced it.", "--model-parallel-size 2")
def retired_flag(a: Arguments) -> Messages:
    """The parser still knows a few old flags, only so that it can refuse them."""
    for dest, successor in _SUCCESSORS.items():
        for flag in a.flags_set(dest):
            yield f"{flag} has been replaced by {successor}"


@flag_rule(
    "ARG009",
    "Add the flag, unless your launcher appends it.",
    "",
    severity="warning",
)
def required_flag_is_missing(a: Arguments) -> Messages:
    """Megatron has no default for the batch and sequence sizes. Launchers often append them."""
    if a.micro_batch_size is None:
        yield "Megatron will not start without --micro-batch-size"
    if a.sequence_length is None:
        yield "Megatron will not start without --seq-length"
    if a.max_position_embeddings is None:
        yield "Megatron will not start without --max-position-embeddings"
