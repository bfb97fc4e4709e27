"""Names for trainers whose files moeconf does not read.

They only word a refusal. Whether a file is refused does not depend on them.
"""

import re
from collections.abc import Set
from typing import Any, NamedTuple


class Other(NamedTuple):
    name: str
    keys: tuple[str, ...] = ()
    """Groups of top-level keys. Its configs have all the keys of one group."""
    code: str | None = None
    """A pattern for the programs that its scripts start, and the modules that they import."""
    runs_megatron: bool = True
    """Whether it can train with Megatron Core."""


_OTHERS = (
    Other("AReaL", ("experiment_name trial_name",), r"\b(areal|realhf)\."),
    Other("Axolotl", ("base_model datasets",), r"\baxolotl\b", runs_megatron=False),
    Other("ChatLearn", ("runtime_args models",), r"\bchatlearn"),
    Other("FlagScale", ("experiment action", "experiment train", "system model"), r"\bflagscale\b"),
    Other(
        "GPT-NeoX",
        ("pipe_parallel_size", "pipe-parallel-size"),
        r"\bdeepy\.py",
        runs_megatron=False,
    ),
    Other("miles", code=r"\b(from|import) miles\b"),
    Other(
        "NeMo",
        ("trainer exp_manager",),
        r"examples/nlp/language_modeling|\bnemo\.collections\b|\bnemo llm\b|launcher_scripts",
    ),
    Other("NeMo Automodel", ("step_scheduler",), r"automodel\b", runs_megatron=False),
    Other("OpenRLHF", code=r"\bopenrlhf\.", runs_megatron=False),
    Other("Primus", ("work_group modules",), r"primus"),
    Other("RLinf", ("runner actor cluster",), r"\brlinf\b"),
    Other(
        "ROLL",
        ("actor_train", "sft_train", "student teacher", "student_train"),
        r"\bstart_\w+_pipeline\.py",
    ),
    Other("SkyRL", ("trainer generator",), r"skyrl|\btrainer\.placement\."),
    Other("torchtitan", code=r"\btorchtitan\b", runs_megatron=False),
)
_BRIDGE = r"\b(from|import) megatron\.bridge\b"


def by_keys(keys: Set[Any]) -> Other | None:
    for other in _OTHERS:
        if any(keys >= set(group.split()) for group in other.keys):
            return other
    return None


def by_code(code: str) -> Other | None:
    """For a script or for Python, without its comments."""
    return next((other for other in _OTHERS if other.code and re.search(other.code, code)), None)


def is_for_bridge(python: str) -> bool:
    return re.search(_BRIDGE, python) is not None
