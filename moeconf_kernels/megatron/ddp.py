"""Which weights autograd need not visit, because DDP's hook would do nothing for them.

For each weight that it visits, autograd and that hook cost the host some microseconds. With 128
experts, that can exceed the time of the kernels.
"""

import weakref
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter
from typing import Any

from megatron.core.distributed import DistributedDataParallel

from moeconf_kernels.megatron.patching import wrap
from moeconf_kernels.megatron.projection import Projection, all_train, at_once
from moeconf_kernels.megatron.stock import is_written_in

_settings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The config of the DDP around each module of experts."""
_hook_tables = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def watch_ddp() -> None:
    wrap(DistributedDataParallel, "__init__", _note_settings)


def _note_settings(build: Callable[..., None], ddp: Any, *args: Any, **named: Any) -> None:
    build(ddp, *args, **named)
    name = "_make_backward_post_hook"
    has_own_hook = name not in vars(ddp) and is_written_in(
        DistributedDataParallel, name, getattr(type(ddp), name)
    )
    for module in ddp.modules():
        if hasattr(module, "ran_fused"):
            _settings[module] = ddp.ddp_config if has_own_hook else None


def untracked_if_idle(experts: Any, projection: Projection) -> Projection:
    """The kernel adds to `main_grad`, which leaves the hook only `overlap_grad_reduce` to do."""
    settings, weights = _settings.get(experts), projection.weights
    is_idle = (
        settings is not None
        and not settings.overlap_grad_reduce
        and projection.into_main_grad
        and projection.deliver is at_once
        and experts.config.cuda_graph_impl == "none"  # a capture asks for each gradient
        and all_train(weights)
        and all(map(hasattr, weights, repeat("main_grad")))
        and not any(any(map(table, weights)) for table in _hook_tables)
    )
    if not is_idle:
        return projection
    for weight in weights:
        weight.grad_added_to_main_grad = True
    return projection._replace(is_tracked=False)
