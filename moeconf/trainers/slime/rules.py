"""What slime checks as it starts, beside what Megatron's `validate_args` does."""

import functools

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    COMPARES_WITH_MODEL,
    Problem,
    Problems,
    launch_error,
    reported,
    schema_error,
)
from moeconf.rules.edits import CP, PP
from moeconf.trainers.common.stages import STAGE_SIZES, stage_sizes_at_one_stage
from moeconf.trainers.slime.view import SlimeView

_refusal = functools.partial(schema_error, scope="slime")
_COMPARED = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "ffn_hidden_size",
    "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size",
    "share_embeddings_and_output_weights",
    "layernorm_epsilon",
    "rotary_base",
)

BAD_VALUE = reported(
    "SLM001",
    "bad_slime_value",
    "slime's counts of nodes, GPUs, prompts, steps and tokens are whole numbers above zero.",
    "Correct the value.",
)
NO_EFFECT = reported(
    "SLM002",
    "slime_drops_setting",
    "slime starts, but it passes over this flag or replaces its value.",
    "Remove the flag.",
    origin="launch",
    severity="warning",
)


@_refusal(
    "SLM003",
    hint=f"Raise {PP}, or remove the stage's size.",
    bad="--decoder-last-pipeline-num-layers 4",
    spoils=STAGE_SIZES,
)
def slime_stage_size_without_pipeline(c: Subject) -> Problems:
    """slime refuses a size for the first or the last stage where there is only one."""
    yield from stage_sizes_at_one_stage(c)


@_refusal("SLM004", hint="Add --max-tokens-per-gpu.", bad="--use-dynamic-batch-size")
def slime_dynamic_batches_without_a_size(c: Subject) -> Problems:
    """Dynamic batching fills each micro-batch up to a number of tokens, which has no default."""
    slime = SlimeView.of(c)
    if slime.use_dynamic_batch_size and slime.max_tokens_per_gpu is None:
        message = "--use-dynamic-batch-size is given without --max-tokens-per-gpu"
        yield slime.problem(message, "use_dynamic_batch_size")


@_refusal("SLM005", hint="Add --use-dynamic-batch-size.", bad="--balance-by-flops")
def slime_balances_fixed_batches(c: Subject) -> Problems:
    """Balancing by FLOPs regroups the samples of micro-batches, so their size must be free."""
    slime = SlimeView.of(c)
    if slime.balance_by_flops and not slime.use_dynamic_batch_size:
        message = "--balance-by-flops is given without --use-dynamic-batch-size"
        yield slime.problem(message, "balance_by_flops")


@_refusal(
    "SLM006",
    hint="Remove --global-batch-size or --num-steps-per-rollout.",
    bad="--rollout-batch-size 32 --num-steps-per-rollout 2 --global-batch-size 32",
    spoils=("global_batch_size",),
    topic="sizes",
)
def slime_steps_contradict_the_batch(c: Subject) -> Problems:
    """The steps for each rollout decide the global batch, so a stated one must agree."""
    slime = SlimeView.of(c)
    if not (slime.num_steps_per_rollout and slime.rollout_batch_size):
        return
    prompts, samples = slime.rollout_batch_size, slime.n_samples_per_prompt
    steps = slime.num_steps_per_rollout
    size = prompts * samples // steps
    if c.global_batch_size != size:
        yield Problem(
            f"the global batch is {c.global_batch_size}, but {prompts} prompts x {samples} "
            f"samples in {steps} steps make it {size}",
            fixes=[{"global_batch_size": size}],
        )


@launch_error(
    "SLM007",
    hint="Lower --global-batch-size, or raise --rollout-batch-size.",
    bad="--rollout-batch-size 8 --n-samples-per-prompt 2 --global-batch-size 32",
    scope="slime",
    topic="sizes",
)
def slime_rollout_fills_no_step(c: Subject) -> Problems:
    """slime trains on whole steps of each rollout, and stops after the first if it holds none."""
    slime = SlimeView.of(c)
    prompts, samples = slime.rollout_batch_size, slime.n_samples_per_prompt
    if prompts and (total := prompts * samples) < (c.global_batch_size or 0):
        yield Problem(
            f"a rollout has {prompts} prompts x {samples} samples = {total}, "
            f"fewer than the global batch of {c.global_batch_size}",
            fixes=[{"global_batch_size": total}],
        )


@_refusal("SLM008", hint="Add --mtp-num-layers.", bad="--enable-mtp-training")
def slime_trains_missing_mtp_layers(c: Subject) -> Problems:
    """There must be MTP layers to train."""
    slime = SlimeView.of(c)
    if slime.enable_mtp_training and not c.mtp_num_layers:
        message = "--enable-mtp-training is given, but the model has no MTP layers"
        yield slime.problem(message, "enable_mtp_training", "mtp_num_layers")


@_refusal(
    "SLM009",
    hint="Source the model file that belongs to this checkpoint, or correct the flag.",
    bad="--hf-checkpoint a-model-of-12-layers --num-layers 8",
    tags=(COMPARES_WITH_MODEL,),
)
def slime_flags_contradict_the_checkpoint(c: Subject) -> Problems:
    """slime takes the architecture from the flags, and compares it with the checkpoint's
    config.json."""
    model = SlimeView.of(c).checkpoint
    for field in _COMPARED:
        wanted = model.get(field)
        if wanted is None:
            continue
        if field == "ffn_hidden_size" and model.get("num_moe_experts") and not _has_dense_layers(c):
            continue
        if getattr(c, field) != wanted:
            message = f"{field} is {getattr(c, field)}, but the checkpoint has {wanted}"
            yield Problem(message, (field,), fixes=[{field: wanted}])


def _has_dense_layers(c: Subject) -> bool:
    """As slime tells, which looks only at a list."""
    return isinstance(c.moe_layer_freq, list) and 0 in c.moe_layer_freq


@_refusal(
    "SLM010",
    hint="Remove --allgather-cp.",
    bad="--hf-checkpoint a-model-without-dsa --allgather-cp --context-parallel-size 2",
    tags=(COMPARES_WITH_MODEL,),
)
def slime_gathers_context_without_dsa(c: Subject) -> Problems:
    """Only sparse attention reads the tokens in the order in which --allgather-cp leaves them."""
    slime = SlimeView.of(c)
    gathers = slime.allgather_cp and c.context_parallel_size > 1
    if gathers and slime.checkpoint.get("experimental_attention_variant") != "dsa":
        message = f"--allgather-cp is given at CP {c.context_parallel_size}, without DSA"
        yield slime.problem(message, "allgather_cp", CP)
