"""NeMo-RL's own checks."""

import functools
import math

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning, reported
from moeconf.rules.edits import CP, LAYOUT, PP, TP, VPP
from moeconf.trainers.nemo_rl.view import NemoView

_error = functools.partial(launch_error, scope="nemo_rl")


def _example(megatron_cfg: str = "", **policy: object) -> str:
    entries = f"enabled: true, {megatron_cfg}" if megatron_cfg else "enabled: true"
    lines = [f"megatron_cfg: {{{entries}}}"]
    lines += [f"{key}: {value}" for key, value in policy.items()]
    return "\n  ".join(["policy:", *lines])


_ON, _OFF = "{enabled: true}", "{enabled: false}"


@_error("NRL001", hint="Set dtensor_cfg.enabled: false.", bad=_example(dtensor_cfg=_ON))
def two_back_ends(c: Subject) -> Problems:
    """NeMo-RL trains a model with Megatron or with DTensor, and stops if both are enabled."""
    nemo = NemoView.of(c)
    if nemo.dtensor:
        fix = {nemo.key("dtensor"): False}
        yield nemo.problem("megatron_cfg and dtensor_cfg are both enabled", "dtensor", fix=fix)


@_error(
    "NRL002",
    hint="Set sequence_packing.enabled: true, or context_parallel_size: 1.",
    bad=_example(f"{CP}: 2", sequence_packing=_OFF),
)
def context_parallelism_without_packing(c: Subject) -> Problems:
    """NeMo-RL splits sequences among the context-parallel ranks as it packs them."""
    nemo = NemoView.of(c)
    if c.context_parallel_size > 1 and not nemo.sequence_packing:
        fixes: list[Edit] = [{nemo.key("sequence_packing"): True}, {CP: 1}]
        yield Problem(f"CP {c.context_parallel_size} needs sequence packing", (CP,), fixes=fixes)


@_error(
    "NRL003",
    hint="Set use_fused_linear_logprobs: false.",
    bad=_example(f"{CP}: 2, use_fused_linear_logprobs: true"),
)
def fused_logprobs_are_excluded(c: Subject) -> Problems:
    """The fused log-probabilities bypass the output layer. They work neither on a split sequence
    nor while that layer's weights are still being gathered."""
    nemo = NemoView.of(c)
    if nemo.use_fused_linear_logprobs and (c.overlap_param_gather or c.context_parallel_size > 1):
        name = "use_fused_linear_logprobs"
        other = "overlap_param_gather" if c.overlap_param_gather else "context parallelism"
        yield nemo.problem(f"{name} does not work with {other}", name, fix={nemo.key(name): False})


@_error(
    "NRL004",
    hint="Set megatron_cfg.defer_fp32_logits: true.",
    bad=_example("defer_fp32_logits: false", logprob_chunk_size=1024),
)
def chunks_need_deferred_logits(c: Subject) -> Problems:
    """Log-probabilities can be computed in chunks only if the logits are cast chunk by chunk."""
    nemo = NemoView.of(c)
    size = nemo.logprob_chunk_size
    if size is not None and size > 0 and not nemo.defer_fp32_logits:
        message = f"logprob_chunk_size is {size}, but defer_fp32_logits is off"
        fix = {nemo.key("defer_fp32_logits"): True}
        yield nemo.problem(message, "logprob_chunk_size", fix=fix)


@_error(
    "NRL005",
    hint="Offload a fraction above 0 of a distributed adam or sgd, or offload nothing.",
    bad=_example("optimizer: {optimizer_cpu_offload: true, optimizer_offload_fraction: 0}"),
)
def optimizer_cannot_be_offloaded(c: Subject) -> Problems:
    """NeMo-RL offloads only the distributed Adam or SGD, and only a share above zero."""
    nemo = NemoView.of(c)
    switch = "optimizer_cpu_offload"
    if not c.optimizer_cpu_offload:
        if nemo.overlap_cpu_optimizer_d2h_h2d and not c.forward_only:
            name = "overlap_cpu_optimizer_d2h_h2d"
            yield nemo.problem(f"{name} needs {switch}", name)
        return
    for field, is_wrong, needed in (
        ("optimizer_offload_fraction", c.optimizer_offload_fraction == 0, 1.0),
        ("use_distributed_optimizer", c.use_distributed_optimizer is False, True),
        ("optimizer", c.optimizer not in (None, "adam", "sgd"), "adam"),
    ):
        if is_wrong:
            message = f"{switch} is on, but {field} is {str(getattr(c, field)).lower()}"
            yield Problem(message, (switch, field), fixes=[{field: needed}])


@_error(
    "NRL006",
    hint="Raise make_sequence_length_divisible_by.",
    bad=_example(f"{TP}: 1, {CP}: 2", sequence_packing=_ON, make_sequence_length_divisible_by=2),
    topic="sizes",
)
def packed_sequences_do_not_split(c: Subject) -> Problems:
    """Each packed sequence is padded to a multiple that must hold 2 x CP with context parallelism,
    times TP with sequence parallelism. NeMo-RL finds out on the first batch."""
    nemo = NemoView.of(c)
    if not nemo.sequence_packing or nemo.dynamic_batching:
        return
    tensor, context = c.tensor_model_parallel_size, c.context_parallel_size
    factors = {}
    if context > 1:
        factors[f"2 x CP {context}"] = 2 * context
    if tensor > 1 and c.sequence_parallel:
        factors[f"TP {tensor}"] = tensor
    needed = math.prod(factors.values())
    if nemo.padding % needed:
        stated = f"make_sequence_length_divisible_by {nemo.padding}"
        message = f"{stated} is no multiple of {' x '.join(factors)} = {needed}"
        yield nemo.problem(message, "padding", fix={nemo.key("padding"): needed})


@_error(
    "NRL007",
    hint="Set dynamic_batching.enabled: false.",
    bad=_example(f"{PP}: 2", dynamic_batching=_ON),
)
def dynamic_batching_is_excluded(c: Subject) -> Problems:
    """Dynamic batching works with neither a pipeline nor sequence packing."""
    nemo = NemoView.of(c)
    if nemo.dynamic_batching and (c.pipeline_model_parallel_size > 1 or nemo.sequence_packing):
        name = "dynamic_batching"
        other = "a pipeline" if c.pipeline_model_parallel_size > 1 else "sequence_packing"
        yield nemo.problem(f"{name} does not work with {other}", name, fix={nemo.key(name): False})


@_error(
    "NRL008",
    hint="Set sequence_packing.enabled: false.",
    bad=_example(sequence_packing=_ON, draft=_ON),
)
def packing_is_excluded(c: Subject) -> Problems:
    """NeMo-RL packs sequences neither for DPO nor while it trains a draft model."""
    nemo = NemoView.of(c)
    if nemo.sequence_packing and (nemo.is_dpo or nemo.draft):
        name = "sequence_packing"
        other = "DPO" if nemo.is_dpo else "a draft model"
        yield nemo.problem(f"{name} does not work with {other}", name, fix={nemo.key(name): False})


@launch_warning(
    "NRL009",
    scope="nemo_rl",
    hint="Make the two equal, or pass --var NRL_IGNORE_TP_ACCURACY_CHECK=1 if the launch sets it.",
    bad=_example(f"{TP}: 4", train_micro_batch_size=1, logprob_batch_size=4),
)
def logprob_batch_differs(c: Subject) -> Problems:
    """From TP 4 on, log-probabilities vary with the batch size, so NeMo-RL wants one size for
    training and for scoring, unless a variable allows two or the policy ratio is forced to 1."""
    nemo = NemoView.of(c)
    if nemo.role == "value" or nemo.accepts_variance or nemo.force_on_policy_ratio:
        return
    size = nemo.train_micro_batch_size
    if c.tensor_model_parallel_size >= 4 and nemo.logprob_batch_size not in (None, size):
        name = "logprob_batch_size"
        message = (
            f"from TP 4 on, NeMo-RL needs {name} {nemo.logprob_batch_size} to equal "
            f"train_micro_batch_size {size}"
        )
        yield nemo.problem(message, name, fix={nemo.key(name): size})


@_error(
    "NRL010",
    hint="Make the optimizer's bf16 and fp16 agree with precision.",
    bad=_example("optimizer: {bf16: true, fp16: false}", precision="float32"),
)
def optimizer_has_another_precision(c: Subject) -> Problems:
    """The precision-aware optimizer must be told the model's precision, and in float32 no
    optimizer may be told a lower one."""
    nemo = NemoView.of(c)
    agreeing = {nemo.key("optimizer_bf16"): c.bf16, nemo.key("optimizer_fp16"): c.fp16}
    is_float32 = not (c.bf16 or c.fp16)

    def mismatch(flag: str, value: str) -> Problem:
        message = f"precision is {c.params_dtype}, but optimizer.{flag} is {value}"
        problem = nemo.problem(message, f"optimizer_{flag}", fix=agreeing)
        return problem._replace(fields=(f"optimizer.{flag}",))

    if c.bf16 and c.use_precision_aware_optimizer and not nemo.optimizer_bf16:
        yield mismatch("bf16", "false")
    if c.fp16 and c.use_precision_aware_optimizer and not nemo.optimizer_fp16:
        yield mismatch("fp16", "false")
    if is_float32 and nemo.optimizer_bf16:
        yield mismatch("bf16", "true")
    if is_float32 and nemo.optimizer_fp16:
        yield mismatch("fp16", "true")


@_error(
    "NRL013",
    hint="Give each pipeline rank one stage.",
    bad=_example(f"{PP}: 2, model_overrides: {{{VPP}: 2}}"),
)
def virtual_stages(c: Subject) -> Problems:
    """NeMo-RL keeps only the first of a rank's model chunks, so the interleaved schedule stops."""
    if (chunks := c.virtual_pipeline_model_parallel_size or 1) > 1:
        message = f"each pipeline rank has {chunks} virtual stages"
        yield Problem(message, (VPP, LAYOUT), fixes=[{VPP: None}, {VPP: None, LAYOUT: None}])


REPEATED_OVERRIDE = reported(
    "NRL011",
    "model_override_repeats_a_key",
    "NeMo-RL refuses a key in model_overrides that megatron_cfg has, or could have, itself.",
    "Set it in megatron_cfg instead.",
    origin="launch",
)
BAD_CLUSTER_SPLIT = reported(
    "NRL012",
    "bad_cluster_split",
    "Generation that is not colocated takes some GPUs of a single node, or else whole nodes, and "
    "training gets the rest.",
    "Correct policy.generation.colocated.resources, or enlarge the cluster.",
    origin="launch",
    topic="sizes",
)
