"""NeMo-RL's own checks."""

import contextlib
import functools
import math

from moeconf.config.plain import shorten
from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Edit
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning, reported
from moeconf.rules.edits import CP, LAYOUT, PP, TP, VPP
from moeconf.trainers.nemo_rl.view import GENERATION, NemoView

_error = functools.partial(launch_error, scope="nemo_rl")


def _example(megatron_cfg: str = "", **policy: object) -> str:
    entries = f"enabled: true, {megatron_cfg}" if megatron_cfg else "enabled: true"
    lines = [f"megatron_cfg: {{{entries}}}"]
    lines += [f"{key}: {value}" for key, value in policy.items()]
    return "\n  ".join(["policy:", *lines])


def _of_grpo(grpo: str = "", loss_fn: str = "", generation: str = "", **policy: object) -> str:
    entries = f"backend: vllm, {generation}" if generation else "backend: vllm"
    lines = [_example("", generation=f"{{{entries}}}", **policy), f"grpo: {{{grpo}}}"]
    return "\n".join([*lines, f"loss_fn: {{{loss_fn}}}"] if loss_fn else lines)


_ON, _OFF = "{enabled: true}", "{enabled: false}"
_SET_BY_NEMO_RL = {
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "gpu_memory_utilization",
    "max_model_len",
    "enforce_eager",
    "enable_prefix_caching",
    "skip_tokenizer_init",
    "enable_expert_parallel",
    "enable_sleep_mode",
    "trust_remote_code",
    "dtype",
    "seed",
}
"""Arguments of vLLM's that NeMo-RL passes itself."""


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
    nor while that layer's weights are still being gathered. GRPO also refuses them with sequence
    packing, and with top-k or top-p sampling."""
    nemo = NemoView.of(c)
    if nemo.use_fused_linear_logprobs and (other := _obstacle_to_fusing(c, nemo)):
        name = "use_fused_linear_logprobs"
        yield nemo.problem(f"{name} does not work with {other}", name, fix={nemo.key(name): False})


def _obstacle_to_fusing(c: Subject, nemo: NemoView) -> str | None:
    if c.overlap_param_gather:
        return "overlap_param_gather"
    if c.context_parallel_size > 1:
        return "context parallelism"
    if nemo.algorithm != "grpo":
        return None
    if nemo.sequence_packing:
        return "sequence packing in GRPO"
    return "top-k or top-p sampling" if nemo.filters_tokens else None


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
    is_dpo = nemo.algorithm == "dpo"
    if nemo.sequence_packing and (is_dpo or nemo.draft):
        name = "sequence_packing"
        other = "DPO" if is_dpo else "a draft model"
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


@launch_warning(
    "NRL014",
    scope="nemo_rl",
    hint="Raise the token budget, or shorten the samples. To save memory, raise CP instead.",
    bad=_example(
        max_total_sequence_length=4096, sequence_packing="{enabled: true, train_mb_tokens: 2048}"
    ),
)
def token_budget_is_below_the_sample(c: Subject) -> Problems:
    """NeMo-RL neither cuts a sample that exceeds a micro-batch's token budget nor runs it alone. It
    raises at the first one. The budget is for all context-parallel ranks together."""
    nemo = NemoView.of(c)
    if not nemo.batching:
        return
    limit, longest = nemo.longest_sample()
    is_teacher = nemo.role == "teacher"
    budgets = [] if is_teacher else ["train_mb_tokens"]
    with contextlib.suppress(Unknown):
        if is_teacher or nemo.rescores or nemo.runs_reference:
            budgets.append("logprob_mb_tokens")
    for name in budgets:
        if (tokens := getattr(nemo, name)) < longest:
            message = (
                f"{name} is {tokens:,}, but {nemo.key(limit)} allows samples of {longest:,} "
                f"tokens, and NeMo-RL raises at the first that is longer than {tokens:,}"
            )
            yield nemo.problem(message, name, fix={nemo.key(name): longest})


@_error(
    "NRL015",
    hint="Train the reward model with DTensor: enable dtensor_cfg, and disable megatron_cfg.",
    bad=_example(reward_model_cfg=_ON),
)
def reward_model_needs_dtensor(c: Subject) -> Problems:
    """NeMo-RL's Megatron back end builds no reward head, and raises if it is asked for one."""
    nemo = NemoView.of(c)
    if nemo.role != "value" and nemo.reward_model:
        yield nemo.problem("NeMo-RL cannot train a reward model with Megatron", "reward_model")


@_error(
    "NRL016",
    hint="Make train_global_batch_size divide num_prompts_per_step x num_generations_per_prompt.",
    bad=_of_grpo(
        "num_prompts_per_step: 12, num_generations_per_prompt: 8", train_global_batch_size=64
    ),
    topic="sizes",
)
def samples_do_not_fill_the_batches(c: Subject) -> Problems:
    """The samples of a step must make whole global batches, and with force_on_policy_ratio exactly
    one. NeMo-RL finds out about the former after the first roll-out."""
    nemo = NemoView.of(c)
    if not (nemo.generates and (batch := c.global_batch_size)) or nemo.role == "teacher":
        return
    samples = nemo.prompts * nemo.responses
    step = f"a step has {nemo.prompts} x {nemo.responses} = {samples} samples"
    is_forced = nemo.algorithm != "distillation" and nemo.force_on_policy_ratio
    if is_forced and nemo.role == "policy" and samples != batch:
        message = f"{step}, but force_on_policy_ratio needs them to be one batch of {batch}"
    elif samples % batch:
        message = f"{step}, which train_global_batch_size {batch} does not divide"
    else:
        return
    yield Problem(message, ("global_batch_size",), fixes=[{"global_batch_size": samples}])


@_error(
    "NRL017",
    hint="Correct policy.generation.",
    bad=_of_grpo(generation="vllm_cfg: {tensor_parallel_size: 4, expert_parallel_size: 2}"),
)
def vllm_is_refused(c: Subject) -> Problems:
    """NeMo-RL starts vLLM with EP = TP x DP. Its pipeline needs the asynchronous engine, and its DP
    the synchronous one. `vllm_kwargs` may not repeat what NeMo-RL passes itself."""
    nemo = NemoView.of(c)
    if not (_leads_generation(nemo) and nemo.backend == "vllm"):
        return
    extra = nemo.vllm_kwargs if isinstance(nemo.vllm_kwargs, dict) else {}
    for name in sorted(_SET_BY_NEMO_RL.intersection(extra)):
        hint = f"Remove it. {GENERATION}.vllm_cfg has the settings that NeMo-RL passes on."
        message = f"vllm_kwargs has {name}, which NeMo-RL passes to vLLM itself"
        yield nemo.problem(message, "vllm_kwargs", hint=hint)
    tp, ep, switch = nemo.vllm_tp, nemo.vllm_ep, nemo.key("async_engine")
    if ep > 1 and ep % tp:
        message = f"vLLM's expert_parallel_size {ep} is no multiple of its TP {tp}"
        yield nemo.problem(message, "vllm_ep", "vllm_tp", fix={nemo.key("vllm_ep"): tp})
    elif ep > tp and nemo.async_engine:
        message = f"async_engine does not work with an expert_parallel_size {ep} above TP {tp}"
        yield nemo.problem(message, "vllm_ep", "async_engine", fix={nemo.key("vllm_ep"): tp})
    if nemo.vllm_pp > 1 and not nemo.async_engine:
        message = f"vLLM's pipeline_parallel_size {nemo.vllm_pp} needs async_engine"
        yield nemo.problem(message, "vllm_pp", fix={switch: True})


@_error(
    "NRL018",
    hint="Set vllm_cfg.kv_cache_dtype: auto.",
    bad=_of_grpo(generation="vllm_cfg: {precision: bfloat16, kv_cache_dtype: fp8}"),
)
def fp8_cache_is_excluded(c: Subject) -> Problems:
    """GRPO and PPO take an FP8 cache only with FP8 weights, the synchronous engine, and a policy
    without a pipeline."""
    nemo = NemoView.of(c)
    if not (_leads_policy_gradient(nemo) and nemo.backend == "vllm"):
        return
    if not (nemo.kv_cache_dtype or "").startswith("fp8"):
        return
    if nemo.vllm_precision != "fp8":
        other = f"precision {nemo.vllm_precision}"
    elif c.pipeline_model_parallel_size > 1:
        other = "a pipeline in the policy"
    elif nemo.async_engine:
        other = "async_engine"
    else:
        return
    name = "kv_cache_dtype"
    yield nemo.problem(
        f"an FP8 cache does not work with {other}", name, fix={nemo.key(name): "auto"}
    )


@_error(
    "NRL019",
    hint="Set loss_fn.use_importance_sampling_correction: true.",
    bad=_of_grpo("", "use_importance_sampling_correction: false", "vllm_cfg: {precision: fp8}"),
)
def samples_need_correction(c: Subject) -> Problems:
    """Samples from an FP8 engine or from older weights are not quite the policy's, so NeMo-RL
    insists on importance sampling."""
    nemo = NemoView.of(c)
    if not _leads_policy_gradient(nemo) or nemo.corrects_sampling:
        return
    needs, fix = "needs use_importance_sampling_correction", {nemo.key("corrects_sampling"): True}
    if nemo.is_async:
        yield nemo.problem(f"asynchronous training {needs}", "is_async", fix=fix)
    elif nemo.backend == "vllm" and nemo.vllm_precision == "fp8":
        yield nemo.problem(f"generation in FP8 {needs}", "vllm_precision", fix=fix)


@_error(
    "NRL020",
    hint="Give generation GPUs of its own and an asynchronous engine, or train synchronously.",
    bad=_of_grpo("async_grpo: {enabled: true}", generation="colocated: {enabled: true}"),
)
def asynchronous_training_is_excluded(c: Subject) -> Problems:
    """Asynchronous GRPO and PPO generate while they train. That takes an asynchronous engine on
    GPUs of its own, though Megatron may generate colocated. GRPO cannot use SGLang for it, and PPO
    only vLLM. Neither has DAPO's sampling and rewards."""
    nemo = NemoView.of(c)
    if not (_leads_policy_gradient(nemo) and nemo.is_async):
        return
    training = f"asynchronous {nemo.algorithm.upper()}"
    refused = f"{training} does not work with"
    for name in ("dynamic_sampling", "reward_scaling", "reward_shaping"):
        if getattr(nemo, name):
            yield nemo.problem(f"{refused} {nemo.key(name)}", name, hint="Turn one of them off.")
    if nemo.backend == "sglang" or (nemo.algorithm == "ppo" and nemo.backend != "vllm"):
        yield nemo.problem(f"{refused} the back end {shorten(nemo.backend)}", "backend", "is_async")
    elif nemo.backend != "megatron" and nemo.colocated:
        yield nemo.problem(f"{refused} colocated generation", "is_async", "colocated")
    if nemo.backend == "vllm" and not nemo.async_engine:
        fix = {nemo.key("async_engine"): True}
        yield nemo.problem(f"{training} needs async_engine", "is_async", fix=fix)


@_error(
    "NRL021",
    hint="Set policy.generation.backend: vllm.",
    bad=_example(generation="{backend: megatron}", router_replay=_ON),
)
def back_end_is_excluded(c: Subject) -> Problems:
    """Only vLLM reports the routes that router replay needs, and SGLang runs only colocated."""
    nemo = NemoView.of(c)
    if not _leads_generation(nemo):
        return
    if nemo.router_replay and nemo.backend != "vllm":
        yield nemo.problem(
            f"router_replay needs vLLM, not {shorten(nemo.backend)}", "router_replay"
        )
    if nemo.backend == "sglang" and not nemo.colocated:
        yield nemo.problem("SGLang generates only if it is colocated", "colocated")


@_error(
    "NRL022",
    hint="Set loss_fn.reference_policy_kl_penalty: 0, or do not skip the reference.",
    bad=_of_grpo(
        "skip_reference_policy_logprobs_calculation: true", "reference_policy_kl_penalty: 0.01"
    ),
)
def penalty_without_a_reference(c: Subject) -> Problems:
    """The KL penalty needs the reference model's log-probabilities."""
    nemo = NemoView.of(c)
    if _leads_policy_gradient(nemo) and nemo.skips_reference and nemo.kl_penalty != 0:
        message = f"the reference is skipped, but the KL penalty is {nemo.kl_penalty}"
        yield nemo.problem(message, "skips_reference", fix={nemo.key("skips_reference"): False})


def _leads_generation(nemo: NemoView) -> bool:
    """What is wrong with generation is reported once, for the policy."""
    return nemo.role == "policy" and nemo.generates


def _leads_policy_gradient(nemo: NemoView) -> bool:
    return nemo.role == "policy" and nemo.algorithm in ("grpo", "ppo")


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
REFUSED_KEY = reported(
    "NRL023",
    "refused_key",
    "NeMo-RL hands `optimizer` and `scheduler` in megatron_cfg to Megatron as keyword arguments. "
    "A key that is near none of Megatron's is only a warning, since another release may have it.",
    "Correct the key, or remove it.",
    origin="launch",
    topic="spelling",
)
UNREAD_KEY = reported(
    "NRL024",
    "unread_key",
    "NeMo-RL accepts any key in most sections, so a misspelt one leaves the setting as it was. "
    "Another release may read the key.",
    "Correct the key.",
    origin="launch",
    severity="warning",
    topic="spelling",
)
NO_RESOLVERS = reported(
    "NRL025",
    "program_has_no_resolvers",
    "run_dpo.py and run_rm.py do not register `add`, `mul`, `div` and `max`, and stop at a value "
    "that uses one. Without the command this is a warning: another program may load the config.",
    "Write the number.",
    origin="launch",
)
DELETED_KEY = reported(
    "NRL026",
    "required_key_is_deleted",
    "NeMo-RL has no defaults for the keys that it requires of the optimizer and of DDP.",
    "Give the key a value instead.",
    origin="launch",
)
