"""The job's peak memory against the GPU's."""

from collections.abc import Iterator

from moeconf.config.catalog import declared
from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Edit
from moeconf.rules.declare import Problem, Problems, launch_warning
from moeconf.rules.edits import EP, PP, TP
from moeconf.rules.launch.examples import BF16, MOE

_SIZES = ("seq_length", "max_tokens_per_gpu", "micro_batch_size", "vocab_size")
_MINOR = (
    *_SIZES,
    "global_batch_size",
    "gradient_accumulation_fusion",
    "make_vocab_size_divisible_by",
    "max_position_embeddings",
    "moe_permute_fusion",
    "position_embedding_type",
)
"""Where a file leaves these to its trainer, their defaults give a lower bound or nearly one."""


@launch_warning(
    "MEM501",
    hint="`moeconf explain` shows what takes the memory, and the changes that free the most.",
    bad={**MOE, **BF16, "hidden_size": 8192, "moe_ffn_hidden_size": 16384},
    good={EP: 8},
    env={"gpus": 8, "device": "h100"},
)
def model_does_not_fit(c: Subject) -> Problems:
    """The predicted peak of the fullest pipeline stage, with an allowance for the allocator, NCCL
    and the CUDA context, must fit the device. It is an estimate for balanced routing, so this is
    only a warning, and there is none for a job that uses something which is not modelled."""
    if c.device.type == "cpu":
        return
    if (capacity := c.device.memory_gib) is None:
        raise Unknown("device")
    # Only a check for a device pays for these.
    from moeconf.model.memory import GIB, estimate
    from moeconf.model.parameters import why_uncountable

    job = c.assuming({name: declared(name).default for name in _MINOR})
    if why_uncountable(job) or (found := estimate(job, c.env.gpus)).unmodelled:
        return
    if found.needed > capacity * GIB:
        least = "about" if c.env.gpus else "at least"
        yield Problem(
            f"stage {found.fullest.stage} peaks at {least} {found.peak / GIB:,.1f} GiB of memory "
            f"on each GPU, and needs {found.needed / GIB:,.1f} GiB with the allowance, but the "
            f"{c.device.name} has {capacity:g} GiB",
            (EP, PP, TP, "device", "gpus"),
            fixes=_fixes(c) if c.env.gpus else (),
        )
    elif c.env.gpus is None:
        raise Unknown("gpus")
    else:
        for name in _SIZES:
            getattr(c, name)  # that a lower bound fits is no verdict


def _fixes(c: Subject) -> Iterator[Edit]:
    from moeconf.rules.launch.savings import savings

    yield from (saving.edit for saving in savings(c))
