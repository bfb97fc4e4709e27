"""NeMo-RL's own checks."""

import functools
import math

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning, reported
from moeconf.rules.edits import CP, LAYOUT, PP, TP, VPP

_error = functools.partial(launch_error, scope="nemo_rl")


def _example(megatron_cfg: str = "", **policy: object) -> str:
    lines = [f"megatron_cfg: {{{', '.join(filter(None, ['enabled: true', megatron_cfg]))}}}"]
    lines += [f"{key}: {value}" for key, value in policy.items()]
    return "\n  ".join(["policy:", *lines])


_ON, _OFF = "{enabled: true}", "{enabled: false}"


@_error("NRL001", hint="Set dtensor_cfg.enabled: false.", bad=_example(dtensor_cfg=_ON))
def two_back_ends(c: Subject) -> Problems:
    """NeMo-RL trains a model with Megatron or with DTensor, and stops if both are enabled."""
    t = c.views["nemo_rl"]
    if t["dtensor"]:
        fix = {f"{t['role']}.dtensor_cfg.enabled": False}
        yield t.problem("megatron_cfg and dtensor_cfg are both enabled", "dtensor", fix=fix)


@_error(
    "NRL002",
    hint="Set sequence_packing.enabled: true, or context_parallel_size: 1.",
    bad=_example(f"{CP}: 2", sequence_packing=_OFF),
)
def context_parallelism_without_packing(c: Subject) -> Problems:
    """NeMo-RL splits sequences among the context-parallel ranks as it packs them."""
    t = c.views["nemo_rl"]
    if c.context_parallel_size > 1 and not t["sequence_packing"]:
        fixes: list[Edit] = [{f"{t['role']}.sequence_packing.enabled": True}, {CP: 1}]
        yield Problem(f"CP {c.context_parallel_size} needs sequence packing", (CP,), fixes=fixes)


@_error(
    "NRL003",
    hint="Set use_fused_linear_logprobs: false.",
    bad=_example(f"{CP}: 2, use_fused_linear_logprobs: true"),
)
def fused_logprobs_are_excluded(c: Subject) -> Problems:
    """The fused log-probabilities bypass the output layer. They work neither on a split sequence
    nor while that layer's weights are still being gathered."""
    t, key = c.views["nemo_rl"], "use_fused_linear_logprobs"
    if t[key] and (c.overlap_param_gather or c.context_parallel_size > 1):
        other = "overlap_param_gather" if c.overlap_param_gather else "context parallelism"
        fix = {f"{t['role']}.megatron_cfg.{key}": False}
        yield t.problem(f"{key} does not work with {other}", key, fix=fix)


@_error(
    "NRL004",
    hint="Set megatron_cfg.defer_fp32_logits: true.",
    bad=_example("defer_fp32_logits: false", logprob_chunk_size=1024),
)
def chunks_need_deferred_logits(c: Subject) -> Problems:
    """Log-probabilities can be computed in chunks only if the logits are cast chunk by chunk."""
    t, key = c.views["nemo_rl"], "logprob_chunk_size"
    if (t[key] or 0) > 0 and not t["defer_fp32_logits"]:
        fix = {f"{t['role']}.megatron_cfg.defer_fp32_logits": True}
        yield t.problem(f"{key} is {t[key]}, but defer_fp32_logits is off", key, fix=fix)


@_error(
    "NRL005",
    hint="Offload a fraction above 0 of a distributed adam or sgd, or offload nothing.",
    bad=_example("optimizer: {optimizer_cpu_offload: true, optimizer_offload_fraction: 0}"),
)
def optimizer_cannot_be_offloaded(c: Subject) -> Problems:
    """NeMo-RL offloads only the distributed Adam or SGD, and only a share above zero."""
    t, switch = c.views["nemo_rl"], "optimizer_cpu_offload"
    if not c.optimizer_cpu_offload:
        if t[overlap := "overlap_cpu_optimizer_d2h_h2d"] and not c.forward_only:
            yield t.problem(f"{overlap} needs {switch}", overlap)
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
)
def packed_sequences_do_not_split(c: Subject) -> Problems:
    """Each packed sequence is padded to a multiple that must hold 2 x CP with context parallelism,
    times TP with sequence parallelism. NeMo-RL finds out on the first batch."""
    t, key = c.views["nemo_rl"], "make_sequence_length_divisible_by"
    if not t["sequence_packing"] or t["dynamic_batching"]:
        return
    tensor, context = c.tensor_model_parallel_size, c.context_parallel_size
    factors = {f"2 x CP {context}": 2 * context} if context > 1 else {}
    if tensor > 1 and c.sequence_parallel:
        factors[f"TP {tensor}"] = tensor
    if t["padding"] % (needed := math.prod(factors.values())):
        message = f"{key} {t['padding']} is no multiple of {' x '.join(factors)} = {needed}"
        yield t.problem(message, "padding", fix={f"{t['role']}.{key}": needed})


@_error(
    "NRL007",
    hint="Set dynamic_batching.enabled: false.",
    bad=_example(f"{PP}: 2", dynamic_batching=_ON),
)
def dynamic_batching_is_excluded(c: Subject) -> Problems:
    """Dynamic batching works with neither a pipeline nor sequence packing."""
    t, key = c.views["nemo_rl"], "dynamic_batching"
    if t[key] and (c.pipeline_model_parallel_size > 1 or t["sequence_packing"]):
        other = "a pipeline" if c.pipeline_model_parallel_size > 1 else "sequence_packing"
        fix = {f"{t['role']}.{key}.enabled": False}
        yield t.problem(f"{key} does not work with {other}", key, fix=fix)


@_error(
    "NRL008",
    hint="Set sequence_packing.enabled: false.",
    bad=_example(sequence_packing=_ON, draft=_ON),
)
def packing_is_excluded(c: Subject) -> Problems:
    """NeMo-RL packs sequences neither for DPO nor while it trains a draft model."""
    t, key = c.views["nemo_rl"], "sequence_packing"
    if t[key] and (t["is_dpo"] or t["draft"]):
        other = "DPO" if t["is_dpo"] else "a draft model"
        fix = {f"{t['role']}.{key}.enabled": False}
        yield t.problem(f"{key} does not work with {other}", key, fix=fix)


@launch_warning(
    "NRL009",
    scope="nemo_rl",
    hint="Make the two equal, or pass --var NRL_IGNORE_TP_ACCURACY_CHECK=1 if the launch sets it.",
    bad=_example(f"{TP}: 4", train_micro_batch_size=1, logprob_batch_size=4),
)
def logprob_batch_differs(c: Subject) -> Problems:
    """From TP 4 on, log-probabilities vary with the batch size, so NeMo-RL wants one size for
    training and for scoring, unless a variable allows two or the policy ratio is forced to 1."""
    t, key = c.views["nemo_rl"], "logprob_batch_size"
    if t["role"] == "value" or t["accepts_variance"] or t["force_on_policy_ratio"]:
        return
    size = t["train_micro_batch_size"]
    if c.tensor_model_parallel_size >= 4 and t[key] not in (None, size):
        message = f"from TP 4 on, NeMo-RL needs {key} {t[key]} to equal "
        fix = {f"{t['role']}.{key}": size}
        yield t.problem(f"{message}train_micro_batch_size {size}", key, fix=fix)


@_error(
    "NRL010",
    hint="Make the optimizer's bf16 and fp16 agree with precision.",
    bad=_example("optimizer: {bf16: true, fp16: false}", precision="float32"),
)
def optimizer_has_another_precision(c: Subject) -> Problems:
    """The precision-aware optimizer must be told the model's precision, and in float32 no
    optimizer may be told a lower one."""
    t = c.views["nemo_rl"]
    wanted = {"optimizer.bf16": c.bf16, "optimizer.fp16": c.fp16}
    for key, is_on in wanted.items():
        is_checked = c.use_precision_aware_optimizer if is_on else not any(wanted.values())
        if is_checked and t[key] != is_on:
            message = f"precision is {c.params_dtype}, but {key} is {str(t[key]).lower()}"
            fix = {f"{t['role']}.megatron_cfg.{name}": on for name, on in wanted.items()}
            yield t.problem(message, key, fix=fix)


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
)
