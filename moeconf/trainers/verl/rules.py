"""verl's own checks."""

import functools

from moeconf.config.subject import Subject
from moeconf.model.grids import batch_shards
from moeconf.rules.declare import (
    COMPARES_WITH_MODEL,
    Problem,
    Problems,
    launch_error,
    launch_warning,
    reported,
)
from moeconf.rules.edits import CP, EP, LAYOUT, PP, TP, VPP
from moeconf.trainers.verl.view import NOT_SET, VerlView

_error = functools.partial(launch_error, scope="verl")
_warning = functools.partial(launch_warning, scope="verl")
_ACTOR, _MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
_ROLLOUT = "actor_rollout_ref.rollout"
_DYNAMIC = f"{_ACTOR}.use_dynamic_bsz=True"


def _example(*overrides: str) -> str:
    return " \\\n  ".join(["python3 -m verl.trainer.main_ppo model_engine=megatron", *overrides])


ENGINE_NOT_SELECTED = reported(
    "VRL001",
    "megatron_is_not_chosen",
    "verl trains with FSDP unless told otherwise, and Hydra then stops at Megatron's keys.",
    "Add model_engine=megatron.",
    origin="launch",
    severity="warning",
)
NO_ENGINE_KEY = reported(
    "VRL002",
    "no_key_of_the_engine",
    "verl's engine takes few of Megatron's fields directly, and stops at any other.",
    "Move the key into override_transformer_config.",
    origin="launch",
)
SIZE_IN_TWO_PLACES = reported(
    "VRL003",
    "size_in_two_places",
    "The engine's sizes make the process groups, whatever the model's config is told afterwards.",
    "Set the size in the engine's own section.",
    origin="launch",
    severity="warning",
)

UNKNOWN_KEY = reported(
    "VRL012",
    "no_key_of_the_class",
    "verl turns most sections of its config into dataclasses, which stop at a key that they lack, "
    "even where a `+` or a file gets it past Hydra.",
    "Correct the key.",
    origin="launch",
    topic="spelling",
)
FOREIGN_KEY = reported(
    "VRL013",
    "key_of_another_verl",
    "Releases and forks of verl differ in their keys. This one lacks the key, so it stops at it or "
    "never reads it. Once --version-of names the release, a key that it refuses is an error.",
    "Remove the key, or name your release with --version-of verl=VERSION.",
    origin="launch",
    severity="warning",
    topic="spelling",
)


def _since(verl: VerlView, release: str, problem: Problem) -> Problems:
    """An error from this release on, and a warning where the version is not known."""
    if verl.version is None:
        message = f"{problem.message}; only a verl before {release} runs that"
        yield problem._replace(message=message, severity="warning")
    elif not verl.version.is_before(release):
        yield problem


@_warning("VRL004", hint="Set it, or turn dynamic batching on.", bad=_example())
def micro_batch_is_not_set(c: Subject) -> Problems:
    """Without dynamic batching, verl stops unless it is given the micro-batch of each GPU."""
    verl = VerlView.of(c)
    if verl.is_launch and not verl.dynamic and verl.micro_batch is None:
        key = verl.key("micro_batch")
        yield verl.problem(f"verl needs {key}, which is not set", "micro_batch", fix={key: 1})


@_error(
    "VRL005",
    hint="Raise data.train_batch_size, or lower ppo_mini_batch_size.",
    bad=_example(f"{_ACTOR}.ppo_micro_batch_size_per_gpu=1", "data.train_batch_size=128"),
    topic="sizes",
)
def mini_batch_exceeds_the_batch(c: Subject) -> Problems:
    """Each step's prompts are cut into mini-batches. verl checks this without dynamic batching."""
    verl = VerlView.of(c)
    if verl.dynamic:
        return
    total, mini = verl.train_batch_size, verl.ppo_mini_batch_size
    if total < mini:
        message = f"data.train_batch_size {total} is less than ppo_mini_batch_size {mini}"
        fix = {verl.key("ppo_mini_batch_size"): total}
        yield verl.problem(message, "train_batch_size", "ppo_mini_batch_size", fix=fix)


@_error(
    "VRL006",
    hint="Change data.train_batch_size, rollout.n or the micro-batch.",
    bad=_example(f"{_ACTOR}.ppo_micro_batch_size_per_gpu=1", "data.train_batch_size=260"),
    topic="sizes",
)
def samples_do_not_split(c: Subject) -> Problems:
    """Without dynamic batching, a step's samples must make whole micro-batches on every rank."""
    verl = VerlView.of(c)
    if verl.role.name != "actor" or verl.dynamic or not c.micro_batch_size:
        return
    prompts, samples, shards = verl.train_batch_size, verl.samples, batch_shards(c, c.gpus)
    unit = shards * c.micro_batch_size
    if prompts * samples % unit:
        yield verl.problem(
            f"{prompts} prompts x {samples} samples is no multiple of "
            f"micro-batch {c.micro_batch_size} x DP {shards} = {unit}",
            "train_batch_size",
            "samples",
            "micro_batch",
        )


@_warning(
    "VRL007",
    hint="Raise the tokens for each GPU, or CP.",
    bad=_example(_DYNAMIC, "data.max_response_length=32768"),
)
def longest_sequence_does_not_fit(c: Subject) -> Problems:
    """Dynamic batching never cuts a sequence. It stops at the first that is longer than the token
    budget of all context-parallel ranks together, which may be hours into the job."""
    tokens, length, ranks = c.max_tokens_per_gpu, c.seq_length, c.context_parallel_size
    if tokens and length and tokens * ranks < length:
        yield Problem(
            f"a sequence may have {length} tokens, but a micro-batch holds {tokens} x CP {ranks}",
            ("max_tokens_per_gpu", "seq_length", CP),
            fixes=[{"max_tokens_per_gpu": (length + ranks - 1) // ranks}],
        )
    elif tokens and length and (verl := VerlView.of(c)).role.name == "actor":
        scored = verl.scoring_tokens
        if isinstance(scored, int) and scored * ranks < length and not verl.skips_scoring:
            key = verl.key("scoring_tokens")
            message = f"a sequence may have {length} tokens, but {key} is {scored} x CP {ranks}"
            yield verl.problem(message, "scoring_tokens", fix={key: (length + ranks - 1) // ranks})


@_warning(
    "VRL008",
    hint="Give the actor, the reference model and the critic the same parallel sizes.",
    bad=_example(_DYNAMIC, f"{_ACTOR}.use_kl_loss=True", f"actor_rollout_ref.ref.megatron.{TP}=2"),
)
def grid_differs_from_the_actors(c: Subject) -> Problems:
    """The jobs share their processes, and Megatron's process groups are made only once, with the
    sizes of the job that starts first."""
    actor = VerlView.of(c).actor_grid
    for field in (TP, PP, VPP, CP, EP):
        size = getattr(c.given, field)
        if field in actor and actor[field] != size:
            message = f"{field} is {size}, but the actor's is {actor[field]}"
            yield Problem(message, (field,), fixes=[{field: actor[field]}])


@_error(
    "VRL009",
    hint="Use Megatron Bridge, which is the default.",
    bad=_example(_DYNAMIC, f"{_ACTOR}.megatron.use_mbridge=False"),
    env={"versions": {"verl": "0.9"}},
)
def bridge_is_needed(c: Subject) -> Problems:
    """From 0.8 on, verl builds every model through a bridge, and for SFT from 0.7 on. That is a
    warning unless its version is known. It builds adapters only through Megatron Bridge."""
    verl = VerlView.of(c)
    since = "0.7" if verl.role.name == "sft" else "0.8"
    if not verl.use_mbridge:
        fix = {verl.key("use_mbridge"): True}
        if verl.version is None:
            message = f"use_mbridge is off, which only a verl before {since} allows"
            hint = "Turn it on, or name your release with --version-of verl=VERSION."
            problem = verl.problem(message, "use_mbridge", hint=hint, fix=fix)
            yield problem._replace(severity="warning")
        elif not verl.version.is_before(since):
            yield verl.problem("use_mbridge must be on", "use_mbridge", fix=fix)
    elif verl.vanilla_mbridge and c.lora_rank:
        fix = {verl.key("vanilla_mbridge"): False}
        yield verl.problem("LoRA does not work with vanilla_mbridge", "vanilla_mbridge", fix=fix)


@_error(
    "VRL010",
    hint="Set model.mtp.enable=False.",
    bad=_example(_DYNAMIC, f"{_MODEL}.path=Qwen3-30B-A3B", f"{_MODEL}.mtp.enable=True"),
    tags=(COMPARES_WITH_MODEL,),
)
def model_has_no_mtp_layer(c: Subject) -> Problems:
    """verl trains the multi-token prediction layers that a checkpoint has, and adds none."""
    verl = VerlView.of(c)
    if verl.role.name != "ref" and verl.mtp and not verl.has_mtp:
        fix = {verl.key("mtp"): False}
        yield verl.problem("mtp.enable is on, but the model has no MTP layer", "mtp", fix=fix)


@_error(
    "VRL011",
    hint="Give the engine's own virtual_pipeline_model_parallel_size the same number.",
    bad=_example(
        _DYNAMIC,
        f"{_ACTOR}.megatron.{PP}=2",
        f"""'+{_ACTOR}.megatron.override_transformer_config.{LAYOUT}="Et*12|(t*12|)*2t*12L"'""",
    ),
    topic="sizes",
)
def virtual_stages_differ_from_the_engines(c: Subject) -> Problems:
    """Megatron chooses its schedule by the virtual stages of the engine's own key. The model is
    built with those of override_transformer_config, or of a pipeline layout there. Where the two
    differ, the schedule crashes in the first step."""
    verl = VerlView.of(c)
    if verl.role.name == "ref" and verl.version and verl.version.is_before("0.8"):
        return  # it ran on the actor's schedule
    of_engine, stated = c.given.virtual_pipeline_model_parallel_size, verl.virtual_stages_of_model
    if stated not in (NOT_SET, None):
        of_model, source = stated, "override_transformer_config"
    elif c.pipeline_model_parallel_layout:
        of_model, source = c.virtual_pipeline_model_parallel_size, "the pipeline layout"
    elif stated is None:
        of_model, source = None, "override_transformer_config"
    else:
        return
    if (of_model or 1) != (of_engine or 1):
        message = (
            f"{source} gives each rank {of_model or 'no'} virtual stages, but "
            f"{verl.role.key(VPP)} is {of_engine or 'null'}"
        )
        problem = verl.problem(message, "virtual_stages_of_model")
        fields = (LAYOUT, VPP) if source == "the pipeline layout" else (VPP,)
        yield problem._replace(fields=fields, fixes=[{VPP: of_model}, {VPP: of_engine}])


@_warning(
    "VRL014",
    hint="Use the key that verl reads, or remove this one.",
    bad=_example(_DYNAMIC, f"{_ACTOR}.router_replay.mode=R3"),
)
def setting_is_never_read(c: Subject) -> Problems:
    """verl's config keeps keys that only older releases or other engines read. It also turns its
    fused loss off where samples are not packed, or where MTP is on."""
    for key, location, why, fix in VerlView.of(c).unread:
        yield Problem(f"{key} has no effect: {why}", (key,), None, [fix] if fix else [], location)


@_error(
    "VRL015",
    hint="Give the roll-out an EP of 1 or of its TP x DP, no TP for its experts, and no pipeline.",
    bad=_example(_DYNAMIC, f"{_ROLLOUT}.expert_parallel_size=4"),
    topic="sizes",
)
def rollout_sizes_are_refused(c: Subject) -> Problems:
    """verl starts no engine with pipeline stages. For vLLM and SGLang, an engine's EP must span
    all of its GPUs, and its experts have no TP of their own."""
    verl = VerlView.of(c)
    if verl.role.name != "actor":
        return
    if verl.rollout_pp > 1:
        message = f"verl's roll-out has no pipeline, but {verl.key('rollout_pp')} is set"
        yield verl.problem(message, "rollout_pp", fix={verl.key("rollout_pp"): 1})
    if verl.is_on_trtllm:
        return
    if verl.rollout_expert_tp not in (None, 1):
        key = verl.key("rollout_expert_tp")
        yield verl.problem(f"{key} is for TensorRT-LLM alone", "rollout_expert_tp", fix={key: None})
    ep, gpus = verl.rollout_ep, verl.rollout_tp * verl.rollout_dp
    if ep not in (1, gpus):
        key = verl.key("rollout_ep")
        message = f"{key} is {ep}, but verl takes only 1 or the roll-out's TP x DP, which is {gpus}"
        yield verl.problem(message, "rollout_ep", "rollout_tp", fix={key: gpus})


@_error(
    "VRL016",
    hint="Remove the setting.",
    bad=_example(_DYNAMIC, f"{_ROLLOUT}.mode=sync"),
    env={"versions": {"verl": "0.9"}},
)
def rollout_setting_is_refused(c: Subject) -> Problems:
    """From 0.7 on, verl has no synchronous roll-out. From 0.8 on, the pass for log-probabilities
    must be batched as training is. These are warnings unless its version is known."""
    verl = VerlView.of(c)
    if verl.role.name != "actor":
        return
    if verl.rollout_mode == "sync":
        key = verl.key("rollout_mode")
        problem = verl.problem(f"{key} is sync", "rollout_mode", fix={key: "async"})
        yield from _since(verl, "0.7", problem)
    if bool(verl.scoring_is_dynamic) != verl.dynamic:
        key = verl.key("scoring_is_dynamic")
        message = f"{key} differs from {verl.key('dynamic')}"
        problem = verl.problem(message, "scoring_is_dynamic", fix={key: verl.dynamic})
        yield from _since(verl, "0.8", problem)


@_warning(
    "VRL017",
    hint="Turn the chunks off. To save memory, set actor_rollout_ref.model.use_fused_kernels=True.",
    bad=_example(
        _DYNAMIC, f"{_ACTOR}.entropy_coeff=0.01", f"{_ACTOR}.entropy_from_logits_with_chunking=True"
    ),
)
def chunked_entropy_cannot_train(c: Subject) -> Problems:
    """The backward pass of one chunk of the entropy edits the logits in place, so autograd raises
    at the next. Only micro-batches of a single chunk get through."""
    verl = VerlView.of(c)
    chunk = verl.entropy_chunk_in_training
    if chunk and chunk < (c.max_tokens_per_gpu or (c.seq_length or 0) // c.context_parallel_size):
        message = f"training needs the entropy, which fails in chunks of {chunk} tokens"
        fix = {verl.key("entropy_in_chunks"): False}
        yield verl.problem(message, "entropy_in_chunks", fix=fix)


@_error(
    "VRL018",
    hint="Change that setting, or turn dynamic_context_parallel off.",
    bad=_example(_DYNAMIC, f"{_ACTOR}.megatron.dynamic_context_parallel=True"),
)
def dynamic_cp_is_refused(c: Subject) -> Problems:
    """verl's dynamic context parallelism needs packed samples and a limit for each rank. It takes
    no virtual stages, no FP8 and no critic."""
    verl = VerlView.of(c)
    if not verl.dynamic_cp or (verl.version and verl.version.is_before("0.9")):
        return
    faults = {
        f"needs {verl.key('tokens_under_dynamic_cp')}": not verl.tokens_under_dynamic_cp,
        "needs use_remove_padding": not verl.is_packed,
        "takes no virtual stages": (c.virtual_pipeline_model_parallel_size or 1) > 1,
        "takes no FP8": bool(c.fp8),
        "is not for a critic": verl.role.name == "critic",
    }
    for fault in filter(faults.get, faults):
        fix = {verl.key("dynamic_cp"): False}
        yield verl.problem(f"dynamic_context_parallel {fault}", "dynamic_cp", fix=fix)


@_warning(
    "VRL019",
    hint="Set it, or turn dynamic batching on.",
    bad=_example(f"{_ACTOR}.ppo_micro_batch_size_per_gpu=1"),
)
def scoring_micro_batch_is_not_set(c: Subject) -> Problems:
    """Without dynamic batching, the pass for log-probabilities needs a micro-batch of its own."""
    verl = VerlView.of(c)
    if verl.role.name != "actor" or not verl.is_launch or verl.dynamic:
        return
    if verl.micro_batch is not None and verl.scoring_micro_batch is None:
        key = verl.key("scoring_micro_batch")
        message = f"verl needs {key}, which is not set"
        yield verl.problem(message, "scoring_micro_batch", fix={key: verl.micro_batch})
