"""Rules about optimizer state that does not load, or that loads into the wrong place."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from moeconf.config.subject import Subject
from moeconf.config.versions import Span
from moeconf.diagnostics import Severity
from moeconf.model.stored.buffers import (
    Bucketing,
    Buffers,
    bucket_sizes,
    buffers_of,
    has_optimizer_for_experts,
)
from moeconf.model.stored.tensors import Shard
from moeconf.rules.declare import Problem, Problems
from moeconf.rules.edits import (
    COUNT_EMBEDDING,
    COUNT_LOSS,
    EP,
    ETP,
    FIRST,
    LAST,
    LAYOUT,
    PP,
    TP,
    VPP,
)
from moeconf.rules.resuming.declare import COST, SHARDED, resume_rule
from moeconf.rules.resuming.differences import compare_weights
from moeconf.rules.resuming.model import causes
from moeconf.rules.resuming.view import Resume

_RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
_SAVE_AGAIN = (
    f"To keep the state, first save it from the old settings with {_RESHARDABLE}. Or else leave it "
    f"behind, with --no-load-optim. {COST}"
)
_KEEP_OR_DROP = f"Keep the saved settings, or leave the state behind with --no-load-optim. {COST}"
_BY_BUFFER = ("dp_reshardable", "dp_zero_gather_scatter", "fully_sharded_bucket_space")
_NO_LONGER_READ = ("fully_sharded_bucket_space", "fully_sharded_model_space")
_OF_THE_SPLIT = (VPP, FIRST, LAST, LAYOUT, COUNT_EMBEDDING, COUNT_LOSS)
_OF_BUCKETS = ("overlap_grad_reduce", "ddp_bucket_size", "ddp_num_buckets")
_GATHERS_IN_THE_STEP = "overlap_param_gather_with_optimizer_step"
_OF_THE_ORDER = ("moe_grouped_gemm", "transformer_impl", EP, ETP, *_OF_THE_SPLIT)
_SHARE_NO_STATE = {"adam", "sgd", "muon"}
_NAMES_GRADIENTS_DTYPE = Span(until="0.19")
_MATCHES_GROUPS_BY_RATE = Span(since="0.19")
_NEW_NAMES = 3.1
"""The `checkpoint_version` since which buffers are named without their gradients' dtype."""


def _later(number: int) -> tuple[str, ...]:
    """One reason why the state does not load is enough."""
    return tuple(f"CKP0{later}" for later in range(number + 1, 49))


def _fault(r: Resume, message: str, names: Iterable[str] = (), **details: Any) -> Problem:
    if names := list(names):
        message += f": {r.describe(names)}"
    return r.problem(message, names or ["no_load_optim"], r.without_optimizer, **details)


def _was_sharded(r: Resume) -> bool | None:
    if r.saved.optimizer_sharding:
        return True
    stated = r.before("use_distributed_optimizer")
    return stated if isinstance(stated, bool) else None


def _sharding(r: Resume) -> str | None:
    """The format of a distributed optimizer's state, where one loads it."""
    if not (r.loads_optimizer and r.saved.format == "torch_dist" and _was_sharded(r)):
        return None
    if not r.job.use_distributed_optimizer or r.job.optimizer not in (None, "adam"):
        return None
    parallel = r.saved_arguments.get("ckpt_fully_parallel_save")
    if r.saved.optimizer_sharding or parallel is None or r.saved.common is None:
        return r.saved.optimizer_sharding
    return "fully_sharded_model_space" if parallel else "dp_zero_gather_scatter"


@resume_rule(
    "CKP040",
    "Add --no-load-optim to go on from the saved iteration, or --finetune to start from 0.",
    "--no-save-optim",
    covers=_later(40),
)
def optimizer_is_not_saved(r: Resume) -> Problems:
    """A checkpoint that was converted, or saved with --no-save-optim, has only the weights.
    Megatron-LM still asks for the optimizer's state."""
    if r.loading.by == "megatron" and r.asks_for_optimizer and r.has_optimizer is False:
        yield _fault(r, "the job loads the optimizer's state, but the checkpoint has none")


@resume_rule("CKP041", _KEEP_OR_DROP, SHARDED, covers=_later(41))
def optimizer_is_another(r: Resume) -> Problems:
    """Each optimizer saves its state in a form of its own. So does the distributed one, and so does
    the plain one with and without master weights."""
    c = r.job
    if not r.loads_optimizer:
        return
    was_sharded = _was_sharded(r)
    names = (c.optimizer, r.before("optimizer"))
    kinds = {name.removeprefix("dist_") for name in names if isinstance(name, str)}
    if len(kinds) > 1:
        severity = None if kinds <= _SHARE_NO_STATE else "warning"
        yield _fault(r, "the state is another optimizer's", ["optimizer"], severity=severity)
    elif c.optimizer not in (None, "adam") or None in (was_sharded, c.use_distributed_optimizer):
        return
    elif was_sharded != c.use_distributed_optimizer:
        kind = "distributed" if was_sharded else "plain"
        message = f"the state is that of the {kind} optimizer, which the job does not use"
        yield r.problem(message, ["use_distributed_optimizer"], r.without_optimizer)
    elif not was_sharded and _only_one_is_float32(r):
        yield _fault(r, "only one of the two jobs has master weights", ["params_dtype"])


def _only_one_is_float32(r: Resume) -> bool:
    dtypes = (r.job.params_dtype, r.before("params_dtype"))
    return "float32" in dtypes and bool(r.changed(["params_dtype"]))


@resume_rule(
    "CKP042",
    f"Use a release that reads it, or leave the state behind with --no-load-optim. {COST}",
    covers=_later(42),
)
def release_cannot_read_the_optimizer(r: Resume) -> Problems:
    """Two formats of releases before 0.14 can no longer be loaded. And 0.20 renamed the buffers, so
    that earlier releases do not find them."""
    sharding, version = _sharding(r), (r.saved.common or {}).get("checkpoint_version")
    is_renamed = isinstance(version, float) and version >= _NEW_NAMES
    if sharding in _NO_LONGER_READ and r.loading.by != "trainer" and not r.loading.has_own_loop:
        message = f"the optimizer's state is {sharding}, which 0.16 and later cannot read"
        # Unless its release is named, the job may run on the one that saved.
        yield _fault(r, message, severity=None if r.loading.release_is_known else "warning")
    elif is_renamed and r.job.release in _NAMES_GRADIENTS_DTYPE and _has_buffers(r):
        message = f"the optimizer's state is of 0.20 or later, which {r.job.release} cannot read"
        yield _fault(r, message)


def _has_buffers(r: Resume) -> bool:
    """Whether the state is loaded as the distributed optimizer's buffers, without names."""
    if r.saved.format != "torch":
        return _sharding(r) in _BY_BUFFER
    is_sharded = _was_sharded(r) and r.job.use_distributed_optimizer
    return bool(r.loads_optimizer and is_sharded and r.job.optimizer in (None, "adam"))


def _expert_ranks(c: Subject) -> int:
    return c.expert_model_parallel_size * c.expert_tensor_parallel_size


@resume_rule(
    "CKP043",
    _SAVE_AGAIN,
    SHARDED,
    f"{SHARDED} --pipeline-model-parallel-size 2",
    covers=_later(43),
)
def optimizer_cannot_be_resharded(r: Resume) -> Problems:
    """By default, the distributed optimizer saves each rank's buffers as they are. Only data and
    context parallelism can then change."""
    if (sharding := _sharding(r)) not in _BY_BUFFER:
        return
    changed = r.changed((TP, PP))
    if not changed and r.job.num_moe_experts and (of_experts := r.changed((EP, ETP))):
        is_moved = _expert_ranks(r.job) != _expert_ranks(r.earlier)
        if is_moved and r.job.finetuning_type in (None, "full"):
            changed = of_experts
    if changed:
        message = f"the optimizer's state is {sharding}, and loads only in the saved layout"
        yield _fault(r, message, changed)


@resume_rule(
    "CKP046",
    "Keep EP at 1 or above 1, as it was, or leave the state behind with --no-load-optim. " + COST,
    f"{SHARDED} {_RESHARDABLE}",
    f"{SHARDED} --expert-model-parallel-size 2",
    covers=("CKP044", "CKP045", "CKP047", "CKP048"),
)
def experts_change_optimizer(r: Resume) -> Problems:
    """With expert parallelism, the experts have an optimizer of their own, and since 0.19 also with
    an ETP that is not TP. No format loads the state of one optimizer into two, or of two into one.
    It is a warning where the checkpoint is yet to be saved."""
    if not r.loads_optimizer or r.job.optimizer not in (None, "adam"):
        return
    if r.job.finetuning_type not in (None, "full") or not r.job.num_moe_experts:
        return
    old = has_optimizer_for_experts(r.earlier, r.earlier_release)
    if old != has_optimizer_for_experts(r.job, r.job.release):
        counts = (
            "two optimizers, but the job has one" if old else "one optimizer, but the job has two"
        )
        message = f"the load stops, since the state is that of {counts}"
        severity: Severity = "warning" if r.is_predicted else "error"
        yield _fault(r, message, r.changed((EP, ETP, TP)), severity=severity)


def _buffers(r: Resume) -> tuple[Buffers, Buffers] | None:
    """Those that were saved, and the job's."""
    trains_all = r.job.finetuning_type in (None, "full") and r.loading.weights
    if not (trains_all and r.earlier_weights) or r.before("finetuning_type") in ("lora", "freeze"):
        return None
    return buffers_of(r.earlier_weights, r.earlier_release), buffers_of(r.weights, r.job.release)


def _bucketing(arguments: Mapping[str, Any], c: Subject, gpus: Any) -> Bucketing | None:
    if not arguments["overlap_grad_reduce"] or arguments.get(_GATHERS_IN_THE_STEP):
        return None
    ranks = gpus // (getattr(c, TP) * getattr(c, PP)) if type(gpus) is int else 1
    size, count = (arguments[dest] for dest in _OF_BUCKETS[1:])
    return Bucketing(
        size if type(size) is int else None, count if type(count) is int else None, ranks
    )


@resume_rule(
    "CKP044",
    _SAVE_AGAIN,
    SHARDED,
    f"{SHARDED} --overlap-grad-reduce",
    covers=("CKP045", "CKP047", "CKP048"),
)
def optimizer_has_other_buffers(r: Resume) -> Problems:
    """Saved buffers load only into buckets of the same sizes and dtypes. Those depend on the padded
    vocabulary, on the layers of each chunk, and on --overlap-grad-reduce, whose default bucket
    grows with more than 40 data ranks."""
    if not _has_buffers(r):
        return
    if dtypes := _changed_dtypes(r):
        yield _fault(r, "the optimizer's buffers have another dtype", dtypes)
    elif buffers := _buffers(r):
        if _sizes_differ(r, *buffers, None, None):
            if r.rows != r.saved_rows:
                rows = f"{r.rows:,} rows, and was padded to {r.saved_rows:,}"
                message = (
                    f"the optimizer's buffers have other sizes: the vocabulary is padded to {rows}"
                )
                yield r.problem(message, ["vocab_size"], r.without_optimizer)
            else:
                fields = dict.fromkeys([*causes(r), *r.changed(_OF_THE_SPLIT)])
                yield _fault(r, "the optimizer's buffers have other sizes", fields)
        elif _buckets_differ(r, *buffers):
            changed = r.changed_arguments(_OF_BUCKETS)
            cause = "" if changed else ": their default size follows the number of data ranks"
            yield _fault(r, f"the optimizer's buffers are cut into other buckets{cause}", changed)


def _changed_dtypes(r: Resume) -> list[str]:
    changed = r.changed(("params_dtype", "fp8_param"))
    if r.job.release in _NAMES_GRADIENTS_DTYPE and r.job.params_dtype == "bfloat16":
        changed += r.changed_arguments(["grad_reduce_in_bf16"])
    return changed


def _buckets_differ(r: Resume, old: Buffers, new: Buffers) -> bool:
    if not all(dest in each for dest in _OF_BUCKETS for each in (r.arguments, r.saved_arguments)):
        return False
    saved_gpus = r.saved_arguments.get("world_size")
    before = _bucketing(r.saved_arguments, r.earlier, saved_gpus)
    now = _bucketing(r.arguments, r.job, (saved_gpus and r.job.env.gpus) or saved_gpus)
    return before != now and _sizes_differ(r, old, new, before, now)


def _sizes_differ(
    r: Resume, old: Buffers, new: Buffers, before: Bucketing | None, now: Bucketing | None
) -> bool:
    saved, wanted = bucket_sizes(r.earlier, old, before), bucket_sizes(r.job, new, now)
    if _sharding(r) == "dp_reshardable":
        return saved != wanted
    # The other formats join the buckets of a buffer.
    return any(sum(sizes) != sum(saved.get(place, ())) for place, sizes in wanted.items())


@resume_rule(
    "CKP047",
    _KEEP_OR_DROP,
    f"{SHARDED} {_RESHARDABLE}",
    f"{SHARDED} --qk-layernorm --dist-ckpt-strictness log_all",
    covers=("CKP045", "CKP048"),
)
def optimizer_has_other_parameters(r: Resume) -> Problems:
    """A weight that is not saved has no state either. And in a plain checkpoint, the plain
    optimizer's state is a list, which must fit the parameters one by one."""
    if not r.loads_optimizer or _has_buffers(r) or not r.is_megatrons:
        return
    if r.saved.format == "torch_dist":
        missing = [name for name in compare_weights(r).missing if "expert_bias" not in name]
        if missing:
            yield _fault(r, f"the optimizer's state lacks {missing[0]}", causes(r))
    elif r.job.optimizer == "adam" and (buffers := _buffers(r)):
        old, new = (_shapes_by_group(each, r.job.params_dtype == "float32") for each in buffers)
        if old != new:
            yield _fault(r, "the optimizer's state lists other parameters", causes(r))


def _by_group(buffers: Buffers) -> dict[tuple[int, bool, bool], list[Shard]]:
    """The plain optimizer's lists. Vectors have one of their own, since they do not decay."""
    groups: dict[tuple[int, bool, bool], list[Shard]] = {}
    for place, shards in buffers.items():
        for shard in shards:
            group = (place.stage, place.of_experts, len(shard.shape) == 1)
            groups.setdefault(group, []).append(shard)
    return groups


def _shapes_by_group(buffers: Buffers, only_counts: bool) -> dict[Any, Any]:
    """Without master weights, the load looks at no shape."""
    return {
        group: len(shards) if only_counts else [shard.shape for shard in shards]
        for group, shards in _by_group(buffers).items()
    }


@resume_rule(
    "CKP045",
    _SAVE_AGAIN,
    SHARDED,
    f"{SHARDED} --moe-grouped-gemm",
    "warning",
)
def optimizer_has_another_order(r: Resume) -> Problems:
    """State that is saved without names loads into whatever parameters now stand in its place. The
    first step then overwrites the weights with other weights. Grouped and sequential experts are in
    different orders, and so are the norms of Transformer Engine and of Megatron's own layers."""
    is_plain = r.loads_optimizer and r.saved.format == "torch" and not _was_sharded(r)
    changed = r.changed(_OF_THE_ORDER)
    if (is_plain or _has_buffers(r)) and changed and (buffers := _buffers(r)):
        old, new = (_contents(_by_group(each) if is_plain else each) for each in buffers)
        if old != new:
            message = "the optimizer's state loads into other parameters, and wrecks the weights"
            yield _fault(r, message, changed)


def _contents(lists: Mapping[Any, list[Shard]]) -> list[Any]:
    return [(shard.holds, shard.shape) for shard in itertools.chain(*lists.values())]


@resume_rule(
    "CKP048",
    f"Keep the saved rates, or leave the state behind with --no-load-optim. {COST}",
    loaded="--lr 1e-5 --override-opt-param-scheduler",
    covers=("CKP060",),
)
def optimizer_has_other_groups(r: Resume) -> Problems:
    """Since 0.19, the saved groups of parameters are looked up by their highest and lowest learning
    rates. So another rate fails, even with --override-opt-param-scheduler."""
    if not (r.loads_optimizer and r.is_megatrons):
        return
    decoupled = r.changed_arguments(["decoupled_lr"])
    if r.job.release in _MATCHES_GROUPS_BY_RATE and r.arguments.get("lr") is not None:
        changed = r.changed_arguments(("lr", "min_lr"))
        if r.arguments.get("decoupled_lr") is not None:
            changed += r.changed_arguments(("decoupled_lr", "decoupled_min_lr"))
        elif decoupled and not _was_sharded(r):
            changed += decoupled
    else:
        is_regrouped = None in (
            r.arguments.get("decoupled_lr"),
            r.saved_arguments.get("decoupled_lr"),
        )
        changed = decoupled if is_regrouped and not _was_sharded(r) else []
    if changed:
        saved = {dest: r.saved_arguments[dest] for dest in changed}
        message = f"the optimizer's groups are not the saved ones: {r.describe(changed)}"
        yield r.problem(message, changed, [*r.without_optimizer, saved])
