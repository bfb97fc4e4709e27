"""Flags whose value is not to be had. These rules run last, when it is known who asked for it."""

from moeconf.flags.arguments import Arguments, Unreadable
from moeconf.flags.table import RENAMED, BadChoice
from moeconf.rules.command_line.declare import Messages, flag_rule
from moeconf.rules.command_line.foreign import foreign_choice
from moeconf.rules.declare import Problem


def _problem(a: Arguments, message: str, dests: list[str], hint: str | None) -> Problem:
    fields = tuple(RENAMED.get(dest, dest) for dest in dests)
    return Problem(message, fields, hint, location=a.written[dests[0]].location)


def _stops_the_job(a: Arguments, dest: str, refused: Unreadable) -> bool:
    if refused.is_foreign:
        return False
    is_certain = a.release_is_known or refused.is_misspelt or refused.hides_flags
    return is_certain or dest in a.needed or dest in a.missed


def _refused(a: Arguments, that_stop_the_job: bool) -> Messages:
    for dest, refused in a.unreadable.items():
        cause = refused.cause
        if isinstance(cause, str) or _stops_the_job(a, dest, refused) != that_stop_the_job:
            continue
        problem = _problem(a, f"{refused.flag} {cause}", [dest], cause.hint)
        if isinstance(cause, BadChoice):  # a fork may have it, so it is no error of type
            problem = foreign_choice(a, refused.flag, cause, problem)._replace(topic="spelling")
        yield problem


@flag_rule(
    "ARG005",
    "Give the variable with --var NAME=VALUE, or export it.",
    "--context-parallel-size $CP",
    origin="schema",
)
def unset_variable(a: Arguments) -> Messages:
    """A flag that defines the model or its layout cannot be checked until its variable is set."""
    waiting: dict[str, list[str]] = {}
    for dest, each in a.unreadable.items():
        if isinstance(each.cause, str) and (each.hides_flags or dest in a.needed):
            waiting.setdefault(each.cause, []).append(dest)
    for name, dests in waiting.items():
        message = (
            f"the variable {name} is not set, and {a.unreadable[dests[0]].flag} needs its value"
        )
        yield _problem(a, message, dests, f"Give it with --var {name}=VALUE, or export it.")


@flag_rule(
    "ARG003",
    "Correct the value. A switch stands alone, or is `true` or `false` in YAML.",
    "--context-parallel-size two",
    origin="schema",
)
def bad_flag_value(a: Arguments) -> Messages:
    """Megatron's parser stops at a value of the wrong type, number or choice. A choice can be
    ignored, since a fork may have it."""
    yield from _refused(a, that_stop_the_job=True)


@flag_rule(
    "ARG004",
    "Correct the value. If your Megatron takes it, pass --ignore ARG004.",
    "--lr-decay-style quadratic",
    severity="warning",
)
def bad_value_outside_the_model(a: Arguments) -> Messages:
    """Megatron's parser refuses this value, but a fork or another release may take it. Once a
    release is named, it is ARG003."""
    yield from _refused(a, that_stop_the_job=False)
