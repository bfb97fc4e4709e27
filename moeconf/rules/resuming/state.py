"""What the rules on the optimizer's state share."""

from collections.abc import Iterable
from typing import Any

from moeconf.config.versions import Span
from moeconf.rules.declare import Problem
from moeconf.rules.resuming.view import Resume

SHARDED = "--use-distributed-optimizer"
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
COST = (
    "Without the optimizer's state, the moments start from zero, the master weights lose their "
    "extra precision, and the learning rate warms up again."
)
SAVE_AGAIN = (
    f"To keep the state, first save it from the old settings with {RESHARDABLE}. Or else leave it "
    f"behind, with --no-load-optim. {COST}"
)
KEEP_OR_DROP = f"Keep the saved settings, or leave the state behind with --no-load-optim. {COST}"

BY_BUFFER = ("dp_reshardable", "dp_zero_gather_scatter", "fully_sharded_bucket_space")
NAMES_GRADIENTS_DTYPE = Span(until="0.19")
"""These releases have it in the name of each saved buffer."""
ON_THE_OPTIMIZER = (
    *("CKP040", "CKP041", "CKP052", "CKP042", "CKP051", "CKP043", "CKP046", "CKP048", "CKP049"),
    *("CKP044", "CKP047", "CKP045"),
)
"""In the order in which they run."""


def after(code: str) -> tuple[str, ...]:
    """The rules that a failing one covers: one reason why the state does not load is enough."""
    return ON_THE_OPTIMIZER[ON_THE_OPTIMIZER.index(code) + 1 :]


def fault(r: Resume, message: str, names: Iterable[str] = (), **details: Any) -> Problem:
    if names := list(names):
        message += f": {r.describe(names)}"
    return r.problem(message, names or ["no_load_optim"], r.without_optimizer, **details)


def was_sharded(r: Resume) -> bool | None:
    if r.saved.optimizer_sharding:
        return True
    stated = r.before("use_distributed_optimizer")
    return stated if isinstance(stated, bool) else None


def sharding_of(r: Resume) -> str | None:
    """The format of a distributed optimizer's state, where one loads it."""
    if not (r.loads_optimizer and r.saved.format == "torch_dist" and was_sharded(r)):
        return None
    if r.job.use_distributed_optimizer is False or r.job.optimizer not in (None, "adam"):
        return None
    parallel = r.saved_arguments.get("ckpt_fully_parallel_save")
    if r.saved.optimizer_sharding or parallel is None or r.saved.common is None:
        return r.saved.optimizer_sharding
    return "fully_sharded_model_space" if parallel else "dp_zero_gather_scatter"


def has_buffers(r: Resume) -> bool:
    """Whether the state is loaded as the distributed optimizer's buffers, without names."""
    if r.saved.format != "torch":
        return sharding_of(r) in BY_BUFFER
    is_sharded = was_sharded(r) and r.job.use_distributed_optimizer is not False
    return bool(r.loads_optimizer and is_sharded and r.job.optimizer in (None, "adam"))
