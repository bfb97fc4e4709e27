"""Explain why no attention kernel is left, and look for a way out."""

import itertools
from collections.abc import Iterator

from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Edit
from moeconf.model.attention import ALLOWED, BACKEND
from moeconf.model.kernel_limits import FLASH, KernelChoice, choices, versions
from moeconf.rules.declare import Problem, Problems
from moeconf.rules.edits import CP, changes
from moeconf.rules.launch.context import COMM, exchange_by, narrower_all_to_all
from moeconf.rules.launch.examples import BF16

_WAYS_OUT: dict[str, Edit] = {
    "flash_attention_version": {"flash_attention_version": None},
    "fp8_dot_product_attention": {
        "fp8_dot_product_attention": False,
        "fp8_multi_head_attention": False,
    },
    "log_max_attention_logit": {"log_max_attention_logit": False},
    "bf16": BF16,
    "deterministic_mode": {"deterministic_mode": False},
    "attention_dropout": {"attention_dropout": 0.0},
}
"""By the field that is blamed, the least intrusive first."""


def dead_end(c: Subject, certain: bool) -> Problems:
    """The finding, if a kernel is lacking in every version (`certain`) or else only in some."""
    outcomes = list(choices(c))
    failed = {(o.call.gpu, o.version): o for o in outcomes if o.kernel is None}
    if not failed:
        return
    gpus, minors = list(dict.fromkeys(o.call.gpu for o in outcomes)), versions(c)
    everywhere = [minor for minor in minors if all((gpu, minor) in failed for gpu in gpus)]
    if not everywhere:
        raise Unknown("device")
    if certain != (len(everywhere) == len(minors)):
        return
    causes, fields = _causes(c, failed[gpus[0], everywhere[-1]])
    where = "" if certain else f" in Transformer Engine {_listed(everywhere)}"
    where += " on any GPU" if len(gpus) > 1 and "compute capability" in causes else ""
    yield Problem(f"no attention kernel is left{where}: {causes}", fields, fixes=_fixes(c, fields))


def _listed(minors: list[int]) -> str:
    firsts = (minor for minor in minors if minor - 1 not in minors)
    lasts = (minor for minor in minors if minor + 1 not in minors)
    runs = zip(firsts, lasts, strict=True)
    return " and ".join(f"2.{a}" if a == b else f"2.{a} to 2.{b}" for a, b in runs)


def _causes(c: Subject, choice: KernelChoice) -> tuple[str, tuple[str, ...]]:
    """What ruled out each kernel, and the fields to blame."""
    backend, fields = c.attention_backend, []
    by_cause: dict[str, list[str]] = {}
    for kernel in ALLOWED[backend]:
        for name in FLASH if kernel == "flash" else [kernel]:
            limit = choice.ruled_out[name]
            by_cause.setdefault(limit.cause.format(k=choice.call), []).append(name)
            fields += limit.fields.split()
    if backend != "auto":
        by_cause[f"{BACKEND} {backend}"] = [k for k in ALLOWED["auto"] if k != backend]
        fields.insert(0, BACKEND)
    elif COMM in fields:
        fields.insert(0, COMM)
    parts: list[str] = []
    for cause, names in by_cause.items():
        kernels = ", ".join(names).replace(", ".join(FLASH), "flash")
        parts.append(f"{cause} rules out {kernels}")
    foreign = ("kv_channels",) if c.mla else ("qk_head_dim", "v_head_dim")
    return "; ".join(parts), tuple(name for name in dict.fromkeys(fields) if name not in foreign)


def _fixes(c: Subject, fields: tuple[str, ...]) -> Iterator[Edit]:
    edits: list[Edit] = [{BACKEND: "auto"}] if BACKEND in fields else []
    if c.context_parallel_size > 1:
        edits += exchange_by(c, "a2a", "p2p")
        edits += itertools.islice(narrower_all_to_all(c), 1)
    edits += (changes(c, edit) for field, edit in _WAYS_OUT.items() if field in fields)
    if "bf16" in fields and c.pipeline_dtype == "float32":
        edits.append({**BF16, "pipeline_dtype": "bfloat16"})
    yield from edits
    yield from ({**a, **b} for a, b in itertools.combinations(edits, 2) if not a.keys() & b.keys())
    if c.context_parallel_size > 1:
        yield {CP: 1} | changes(c, {COMM: None, "hierarchical_context_parallel_sizes": None})
