"""Sequence length and batch sizes against the parallel sizes and the pipeline schedule."""

import math
from collections.abc import Iterator

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.grids import batch_shards, idle_share, micro_batches
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning
from moeconf.rules.edits import CP, PP, TP, VPP, near, rounded
from moeconf.rules.launch.examples import INTERLEAVED, PIPELINE, TENSOR_PARALLEL

GLOBAL, MICRO, GROUP = "global_batch_size", "micro_batch_size", "microbatch_group_size_per_vp_stage"
_TOKEN_ALIGNMENT = 32
"""Enough for every FP8 and FP4 recipe."""


def sequence_lengths(c: Subject, length: int) -> Iterator[Edit]:
    """Lengths near `length` that every rank can take its share of."""
    by_tp = c.tensor_model_parallel_size if c.sequence_parallel else 1
    by_cp = c.context_parallel_size
    share = math.lcm(by_tp, 2 if by_cp > 1 else 1, _TOKEN_ALIGNMENT if c.fp8 or c.fp4 else 1)
    yield from rounded("seq_length", length, by_cp * share, "nearest")


@launch_error(
    "SEQ501",
    hint="Make seq_length a multiple of 2 x CP, and with sequence parallelism of TP x CP.",
    bad={**TENSOR_PARALLEL, "seq_length": 4098},
    good={"seq_length": 4096},
)
def sequence_does_not_split(c: Subject) -> Problems:
    """Context parallelism gives each rank two equal pieces of a sequence, one early and one late.
    Sequence parallelism then splits a rank's positions again, among the TP ranks."""
    length = c.seq_length
    if length is None or c.variable_seq_lengths:  # the trainer pads each batch
        return
    ranks = c.context_parallel_size
    pieces = 2 if ranks > 1 and c.attention_cp_layout == "zigzag" else 1
    if length % (pieces * ranks):
        divisor = f"2 x CP {ranks} = {2 * ranks}" if pieces == 2 else f"CP {ranks}"
        message = f"seq_length {length} is no multiple of {divisor}"
        yield Problem(message, ("seq_length", CP), fixes=sequence_lengths(c, length))
    elif c.sequence_parallel and length // ranks % c.tensor_model_parallel_size:
        positions = f"{length} / CP {ranks} = {length // ranks}" if ranks > 1 else length
        yield Problem(
            f"sequence parallelism cannot split {positions} positions "
            f"over TP {c.tensor_model_parallel_size}",
            ("seq_length", TP, *([CP] if ranks > 1 else []), "sequence_parallel"),
            fixes=sequence_lengths(c, length),
        )


def _batches(c: Subject, total: int, micro: int, shards: int) -> Iterator[Edit]:
    """A smaller micro-batch trains the same model, so it goes before another global batch."""
    group = 1
    if c.virtual_pipeline_model_parallel_size:
        group = c.microbatch_group_size_per_vp_stage or 1
    smaller = near(micro, lambda size: size < micro and total % (size * shards * group) == 0)
    yield from ({MICRO: size} for size in smaller)
    yield from rounded(GLOBAL, total, micro * shards * group, "nearest")


@launch_error(
    "BAT501",
    hint="Make global_batch_size a multiple of micro_batch_size x DP.",
    bad={MICRO: 2, GLOBAL: 24},
    good={GLOBAL: 32},
    env={"gpus": 8},
)
def batch_does_not_split(c: Subject) -> Problems:
    """Every data-parallel rank runs the same whole number of micro-batches. DP is the GPUs divided
    by TP x CP x PP; expert parallelism does not lower it."""
    total, micro = c.global_batch_size, c.micro_batch_size
    if total is None or micro is None:
        return
    if total % micro and c.env.gpus is None:
        message = f"{GLOBAL} {total} is no multiple of {MICRO} {micro}"
        yield Problem(message, (GLOBAL, MICRO), fixes=_batches(c, total, micro, 1))
        return
    shards = batch_shards(c, c.gpus)
    if total % (micro * shards):
        yield Problem(
            f"{GLOBAL} {total} is no multiple of {MICRO} {micro} x DP {shards} = {micro * shards}, "
            f"where DP = {c.gpus} GPUs / (TP {c.tensor_model_parallel_size} "
            f"x CP {c.context_parallel_size} x PP {c.pipeline_model_parallel_size})",
            (GLOBAL, MICRO, "gpus"),
            fixes=_batches(c, total, micro, shards),
        )


def _is_interleaved(c: Subject) -> bool:
    return c.virtual_pipeline_model_parallel_size is not None and c.pipeline_model_parallel_size > 1


@launch_error(
    "BAT502",
    hint="Unset microbatch_group_size_per_vp_stage, which makes it PP.",
    bad={**INTERLEAVED, GROUP: 2},
    fix={GROUP: None},
    scope="parallel",
    spoils=(GROUP,),
)
def group_is_shorter_than_the_pipeline(c: Subject) -> Problems:
    """The interleaved schedule sends micro-batches through a virtual stage in groups, and a group
    must fill the pipeline."""
    if _is_interleaved(c):
        group, stages = c.microbatch_group_size_per_vp_stage or 0, c.pipeline_model_parallel_size
        if group < stages:
            yield Problem(f"{GROUP} is {group}, less than PP {stages}", (GROUP, PP))


def _schedules(c: Subject, total: int, micro: int, count: int) -> Iterator[Edit]:
    stages = c.pipeline_model_parallel_size
    groups = near(stages, lambda size: stages <= size <= count and not 0 < count % size < stages)
    if count % stages == 0:
        yield {GROUP: None}
    yield from ({GROUP: size} for size in groups[:1])
    yield from _batches(c, total, micro, total // (micro * count))


@launch_error(
    "BAT503",
    hint="Make the number of micro-batches a multiple of PP, or do without virtual stages.",
    bad={**INTERLEAVED, MICRO: 1, GLOBAL: 36},
    good={GLOBAL: 32},
    env={"gpus": 8},
)
def micro_batches_do_not_fill_groups(c: Subject) -> Problems:
    """The interleaved schedule needs one full group of micro-batches, and a last group that is no
    shorter than the pipeline. It raises on the first step."""
    total, micro = c.global_batch_size, c.micro_batch_size
    # With dynamic batching, the trainer makes up micro-batches that fill the groups.
    if total is None or micro is None or not _is_interleaved(c) or c.max_tokens_per_gpu:
        return
    count, stages = micro_batches(c, c.gpus) or 0, c.pipeline_model_parallel_size
    group = c.microbatch_group_size_per_vp_stage or stages
    if count < group:
        fault = f"fewer than one group of {group}"
    elif 0 < count % group < stages:
        fault = (
            f"so groups of {group} leave a last one of {count % group}, shorter than PP {stages}"
        )
    else:
        return
    yield Problem(
        f"a step has {total} / ({micro} x DP {total // (micro * count)}) = {count} micro-batches, "
        + fault,
        (GLOBAL, MICRO, PP, VPP, GROUP, "gpus"),
        fixes=_schedules(c, total, micro, count),
    )


@launch_warning(
    "BAT504",
    hint="Raise global_batch_size, or lower micro_batch_size or pipeline_model_parallel_size.",
    bad={**PIPELINE, MICRO: 1, GLOBAL: 4},
    good={GLOBAL: 64},
    env={"gpus": 8},
)
def pipeline_is_mostly_idle(c: Subject) -> Problems:
    """Each step fills and drains the pipeline, which leaves a GPU idle for (PP - 1) / (M + PP - 1)
    of the time with M micro-batches. With fewer micro-batches than stages that is half or more."""
    stages = c.pipeline_model_parallel_size
    if stages == 1 or not (c.global_batch_size and c.micro_batch_size) or _is_interleaved(c):
        return
    count = micro_batches(c, c.gpus) or stages
    if count < stages:
        batches = "1 micro-batch" if count == 1 else f"{count} micro-batches"
        yield Problem(
            f"a step sends {batches} through {stages} stages, "
            f"so each GPU is idle for {idle_share(c, count):.0%} of it",
            (GLOBAL, MICRO, PP, "gpus"),
        )
