"""Flags and choices that the release lacks, and what other releases call them."""

from moeconf.config.plain import show
from moeconf.config.versions import MINORS, Minor, Span, closest
from moeconf.diagnostics import Edit, Severity
from moeconf.flags.arguments import Arguments, UnknownFlag
from moeconf.flags.history import declarations_of
from moeconf.flags.table import BadChoice, releases_with
from moeconf.rules.command_line.declare import Messages, flag_rule
from moeconf.rules.declare import Problem

_RENAMINGS = [
    ("--cuda-graph-scope", "--cuda-graph-modules"),
    ("--hybrid-context-parallel", "--dynamic-context-parallel"),
    ("--create-all-gather-group", "--create-separate-param-all-gather-groups"),
    ("--disable-ckpt-fully-parallel-save", "--no-ckpt-fully-parallel-save"),
    ("--inference-max-batch-size", "--inference-max-requests"),
    ("--inference-dynamic-batching-cuda-graph-max-tokens", "--inference-cuda-graph-max-tokens"),
    ("--muon-use-nesterov", "--muon-nesterov"),
    ("--rl-offload-inference-model-weights-when-idle", "--rl-offload-inference-model-weights"),
    ("--tiktoken-special-tokens", "--tokenizer-special-tokens"),
]
"""Each flag beside its later name. Both take the same values."""
_OTHER_NAME = dict(_RENAMINGS) | {later: earlier for earlier, later in _RENAMINGS}
_NEAREST = {
    "--hybrid-layer-pattern": "--is-hybrid-model with --hybrid-override-pattern",
    "--moe-flex-dispatcher-num-sms": "--moe-deepep-num-sms or --moe-hybridep-num-sms",
    "--no-weight-decay-cond-type": "--apply-wd-to-qk-layernorm",
}
"""What does a flag's job in the releases that lack it, where a new spelling is not enough."""
_OTHER_CHOICE = {"gdn": "gated_delta_net"}


@flag_rule(
    "ARG002",
    "Remove it. If your Megatron or your training script adds this flag, pass --ignore ARG002.",
    "--my-own-switch",
    origin="launch",
)
def foreign_flag(a: Arguments) -> Messages:
    """Megatron's parser stops at a flag that neither it nor the training script declares. This is
    a warning unless both are known: a fork or a program of your own may have the flag."""
    for name, flag in a.unknown_flags.items():
        if having := releases_with(name):
            yield _of_another_release(a, name, flag, having)._replace(severity=_severity(flag))
    unknown = {name: flag for name, flag in a.unknown_flags.items() if not releases_with(name)}
    if unknown:
        yield _of_no_modelled_release(a, unknown)


def _severity(flag: UnknownFlag) -> Severity:
    return "error" if flag.is_certain else "warning"


def _of_no_modelled_release(a: Arguments, flags: dict[str, UnknownFlag]) -> Problem:
    names = ", ".join(show(name) + _last_seen(name) for name in flags)
    if len(flags) > 1:
        message = f"{len(flags)} flags are not in megatron-core {a.table.version}: {names}"
    else:
        message = f"{names} is no flag of megatron-core {a.table.version}"
    first = next(iter(flags.values()))
    hint = None
    if guesses := [flag.meant for flag in flags.values() if flag.meant]:
        own = "If your code adds the flag, pass --ignore ARG002."
        hint = f"Did you mean {' and '.join(guesses)}? {own}"
    return Problem(message, tuple(flags), hint, location=first.location, severity=_severity(first))


def _last_seen(name: str) -> str:
    releases = list(declarations_of(name))
    return f" (last in {releases[-1]})" if releases else ""


def _of_another_release(a: Arguments, name: str, flag: UnknownFlag, having: list[Minor]) -> Problem:
    problem = Problem(_absence(a, name, having), (name,), location=flag.location)
    if (other := _OTHER_NAME.get(name, "")) in a.table.flags:
        several = a.table.flags[other].nargs
        value = _split(flag.words) if several else " ".join(flag.words) or True
        return _renamed(a, problem, other, having, {name: False, other: value})
    advice = f"Use {_NEAREST[name]}" if name in _NEAREST else "Remove it"
    own = " If your training script adds this flag, pass --ignore ARG002."
    return problem._replace(hint=_hint(a, advice, having) + own)


def _split(words: list[str]) -> list[str]:
    """In YAML, a list of values is one word, perhaps in brackets."""
    return " ".join(words).removeprefix("[").removesuffix("]").replace(",", " ").split()


def foreign_choice(a: Arguments, name: str, refusal: BadChoice, problem: Problem) -> Problem:
    """Reword the problem of a refused choice, if another release takes it."""
    if not (having := releases_with(name, refusal.word)):
        return problem
    problem = problem._replace(message=_absence(a, f"{name} {refusal.word}", having))
    if (other := _OTHER_CHOICE.get(refusal.word, "")) in refusal.choices:
        return _renamed(a, problem, other, having, {name: other})
    return problem._replace(hint=_hint(a, f"Use one of {', '.join(refusal.choices)}", having))


def _renamed(
    a: Arguments, problem: Problem, other: str, having: list[Minor], edit: Edit
) -> Problem:
    message = f"{problem.message}, and {a.table.minor} calls it {other}"
    return problem._replace(message=message, hint=_hint(a, f"Use {other}", having), fixes=[edit])


def _absence(a: Arguments, what: str, having: list[Minor]) -> str:
    since = None if having[0] == MINORS[0] else having[0]
    span = Span(since, None if having[-1] == MINORS[-1] else having[-1])
    if a.table.minor in span:
        return f"{a.table.minor} has no {what}; it is in {', '.join(having)}"
    return span.absence(what, a.table.minor)


def _hint(a: Arguments, advice: str, having: list[Minor]) -> str:
    minor = closest(having, a.table.minor)
    if a.release_is_known:
        return f"{advice}, or run Megatron {minor}."
    return f"{advice}, or pass --megatron {minor} if that release will run the job."
