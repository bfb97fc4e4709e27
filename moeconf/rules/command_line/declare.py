"""How a rule about flags is declared: as one about fields is, but its examples are flags."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from moeconf.diagnostics import Edit, Severity
from moeconf.rules.registry import Rule, register

if TYPE_CHECKING:
    from moeconf.formats.megatron.arguments import Arguments as Arguments
else:
    Arguments = object  # only command lines pay for loading the table of flags

EXAMPLE_FLAGS = (
    "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 "
    "--max-position-embeddings 1024 --micro-batch-size 1"
)
"""The command line that the examples add to."""

Messages = Iterator[str]


class FlagCheck(NamedTuple):
    rule: Rule
    run: Callable[[Arguments], Messages]
    bad: str
    """Flags that break the rule; empty where it takes a missing flag to."""
    covers: tuple[str, ...]
    """Launch rules that would find the same fault a second time."""
    env: dict[str, Any]
    """What the example needs of its `Environment`."""


CHECKS: list[FlagCheck] = []


def flag_rule(
    code: str,
    hint: str,
    bad: str,
    fix: Edit | None = None,
    severity: Severity = "error",
    covers: tuple[str, ...] = (),
    **env: Any,
) -> Callable[[Callable[[Arguments], Messages]], Rule]:
    def declare(run: Callable[[Arguments], Messages]) -> Rule:
        reason = run.__doc__ or ""
        if bad:
            reason += f" An example is `{bad}`."
        rule = register(Rule(code, run.__name__, "megatron", severity, reason, hint, fix=fix))
        CHECKS.append(FlagCheck(rule, run, bad, covers, env))
        return rule

    return declare


def listed(flags: list[str]) -> str:
    return " and ".join(flags)
