"""Transformer Engine's choice of an attention kernel."""

from collections.abc import Iterator

from moeconf.config.subject import Subject
from moeconf.model.attention import ALLOWED, BACKEND
from moeconf.model.own_layers import is_replaced
from moeconf.rules.declare import Problem, Problems, launch_warning, stack_error
from moeconf.rules.edits import CP
from moeconf.rules.launch.examples import BF16, MLA
from moeconf.rules.launch.experts import trains

_SWITCHES = {"flash": "NVTE_FLASH_ATTN", "fused": "NVTE_FUSED_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}


def _contradicted(c: Subject, backend: str) -> Iterator[str]:
    for kernel, name in _SWITCHES.items():
        value = (c.env.variables or {}).get(name)
        if value is not None and str(value) != str(int(kernel in ALLOWED[backend])):
            yield f"{name}={value}"


@stack_error(
    "KRN501",
    hint="Unset the variable on the target, and choose with attention_backend alone.",
    bad={**BF16, BACKEND: "auto"},
    good={BACKEND: "flash"},
    env={"variables": {"NVTE_FUSED_ATTN": "0"}},
    covers=("KRN503", "KRN504"),
)
def variable_contradicts_the_backend(c: Subject) -> Problems:
    """Megatron sets NVTE_FLASH_ATTN, NVTE_FUSED_ATTN and NVTE_UNFUSED_ATTN from attention_backend,
    all three to 1 for auto. It stops if one already has another value."""
    if c.env.variables and (wrong := list(_contradicted(c, c.attention_backend))):
        yield Problem(
            f"{BACKEND} is {c.attention_backend}, which rules out {' and '.join(wrong)}",
            (BACKEND,),
            fixes=[{BACKEND: backend} for backend in ALLOWED],
        )


@stack_error(
    "KRN502",
    hint="Unset the variable on the target, or unset flash_attention_version.",
    bad={**BF16, "flash_attention_version": 3},
    fix={"flash_attention_version": None},
    env={"variables": {"NVTE_FLASH_ATTN_V2": "1"}},
    since="0.19",
)
def variable_contradicts_the_flash_version(c: Subject) -> Problems:
    """Megatron turns the other generations of FlashAttention off through NVTE_FLASH_ATTN_V2, V3
    and V4, and stops if the target has turned one of them on."""
    if c.env.variables and (wanted := c.flash_attention_version):
        for name in (f"NVTE_FLASH_ATTN_V{other}" for other in (2, 3, 4) if other != wanted):
            if (value := str(c.env.variables.get(name, "0"))) != "0":
                yield f"flash_attention_version is {wanted}, which rules out {name}={value}"


def _dead_ends(c: Subject, certain: bool) -> Problems:
    allowed = ALLOWED[c.attention_backend]
    if "unfused" in allowed and c.context_parallel_size == 1 and not c.fp8_dot_product_attention:
        return  # the unfused kernel takes everything else
    if not trains(c):  # generation calls FlashAttention itself
        return
    if not allowed and (is_replaced(c, "attention") or "flags" in c.views):  # ARG110 reads --spec
        return
    from moeconf.rules.launch.dead_ends import dead_end  # most jobs never need the table

    yield from dead_end(c, certain)


@stack_error(
    "KRN503",
    hint="Set attention_backend: auto, or change a setting that rules a kernel out.",
    bad={**BF16, CP: 2, "softmax_type": "learnable"},
    good={"cp_comm_type": "a2a"},
    env={"device": "h100"},
)
def no_attention_kernel_is_left(c: Subject) -> Problems:
    """Transformer Engine has a flash, a fused and an unfused attention kernel. Each has its limits
    on the dtype, the GPU, the head sizes, sinks, windows and context parallelism. Where none is
    left, the first forward pass raises and does not say why."""
    yield from _dead_ends(c, certain=True)


@launch_warning(
    "KRN504",
    hint="Name the target's version of transformer_engine, or change a setting that rules a "
    "kernel out.",
    bad={**BF16, **MLA, BACKEND: "flash"},
    good={BACKEND: "auto"},
    env={"device": "a100"},
)
def attention_kernel_depends_on_the_version(c: Subject) -> Problems:
    """Some versions of Transformer Engine have no attention kernel for this job, and others have
    one. With the version given, this becomes KRN503 or goes away."""
    yield from _dead_ends(c, certain=False)
