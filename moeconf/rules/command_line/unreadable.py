"""Flags whose value is not to be had. These rules run last, when it is known who asked for it."""

from moeconf.flags.arguments import Arguments
from moeconf.flags.table import RENAMED, BadChoice, BadValue
from moeconf.rules.command_line.declare import Messages, flag_rule
from moeconf.rules.command_line.foreign import foreign_choice
from moeconf.rules.declare import Problem


def _problem(a: Arguments, message: str, dests: list[str], hint: str | None) -> Problem:
    fields = tuple(RENAMED.get(dest, dest) for dest in dests)
    return Problem(message, fields, hint, location=a.written[dests[0]].location)


def _refused(a: Arguments, that_matter: bool) -> Messages:
    for dest, (flag, cause, hides_flags) in a.unreadable.items():
        matters = a.release_is_known or hides_flags or dest in a.needed or dest in a.missed
        if isinstance(cause, BadValue) and matters == that_matter:
            problem = _problem(a, f"{flag} {cause}", [dest], cause.hint)
            yield (
                foreign_choice(a, flag, cause, problem) if isinstance(cause, BadChoice) else problem
            )


@flag_rule(
    "ARG005",
    "Give the variable with --var NAME=VALUE, or export it.",
    "--context-parallel-size $CP",
    origin="schema",
)
def unset_variable(a: Arguments) -> Messages:
    """A flag that defines the model or its layout cannot be checked until its variable is set."""
    waiting: dict[str, list[str]] = {}
    for dest, (_, cause, hides_flags) in a.unreadable.items():
        if isinstance(cause, str) and (hides_flags or dest in a.needed):
            waiting.setdefault(cause, []).append(dest)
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
    """Megatron's parser stops at a value of the wrong type, number or choice."""
    yield from _refused(a, that_matter=True)


@flag_rule(
    "ARG004",
    "megatron-core 0.20.1 will stop here: correct the value, or name your release with --megatron.",
    "--lr-decay-style quadratic",
    severity="warning",
)
def bad_value_outside_the_model(a: Arguments) -> Messages:
    """The parser of 0.20.1 refuses this value, but the flag has no bearing on the model or its
    layout. Most such values belong to another release. Once a release is named, it is ARG003."""
    yield from _refused(a, that_matter=False)
