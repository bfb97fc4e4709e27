"""Findings about single flags."""

from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages, flag_rule
from moeconf.rules.declare import reported

MISSPELT_FLAG = reported(
    "ARG001",
    "misspelt_flag",
    "Megatron's parser stops at a flag that it does not know, and takes no abbreviations. This "
    "one differs from a known flag only by a slip in one word.",
    "Correct the flag.",
    topic="spelling",
)
REPEATED_FLAG = reported(
    "ARG006",
    "repeated_flag",
    "Of two values for one flag, Megatron takes the last and drops the first in silence.",
    "Remove the one that you do not mean.",
    severity="warning",
)
STRAY_FLAG = reported(
    "ARG007",
    "flag_outside_model_args",
    "A launcher passes on only the keys below MODEL_ARGS.",
    "Indent it below MODEL_ARGS.",
    severity="warning",
)
DIFFERS_FROM_MODEL = reported(
    "ARG010",
    "flags_differ_from_model",
    "Megatron builds the model from its flags alone, so it would not be the one in config.json.",
    "Change the flags, unless the difference is meant.",
    origin="launch",
    severity="warning",
)
FITS_ANOTHER_RELEASE = reported(
    "ARG011",
    "flags_fit_another_release",
    "Where nothing names the release, a command line is judged by the one that its flags fit.",
    "Name the release that will run the job with --megatron.",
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
