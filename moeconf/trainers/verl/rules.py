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
from moeconf.rules.edits import CP, EP, PP, TP, VPP
from moeconf.trainers.verl.view import VerlView

_error = functools.partial(launch_error, scope="verl")
_warning = functools.partial(launch_warning, scope="verl")
_ACTOR, _MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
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
