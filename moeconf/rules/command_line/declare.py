"""A rule about flags is a `Rule` too. It reads the parsed arguments, and its example is flags."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from moeconf.config.subject import Subject, Unknown, UnknownVariable
from moeconf.config.versions import Minor
from moeconf.diagnostics import Edit, Origin, Severity
from moeconf.flags.arguments import Arguments
from moeconf.flags.table import RENAMED
from moeconf.rules.declare import Problem, Problems, Rule, Topic

EXAMPLE_FLAGS = (
    "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 "
    "--max-position-embeddings 1024 --micro-batch-size 1"
)
"""The command line that the examples add to."""

Messages = Iterator[str | Problem]


def flag_rule(
    code: str,
    hint: str,
    bad: str,
    fix: Edit | None = None,
    severity: Severity = "error",
    origin: Origin = "megatron",
    covers: tuple[str, ...] = (),
    since: Minor | None = None,
    until: Minor | None = None,
    topic: Topic | None = None,
    **env: Any,
) -> Callable[[Callable[[Arguments], Messages]], Rule]:
    """`bad` is empty where it takes a missing flag to break the rule."""

    def declare(run: Callable[[Arguments], Messages]) -> Rule:
        def check(c: Subject) -> Problems:
            a: Arguments = c.views["flags"]
            a.reads = {}
            if a.target.env.gpus != c.env.gpus:  # a launcher's count comes after the flags are read
                a.target = Subject({}, c.env)
            try:
                yield from (_at_its_flags(a, said) for said in run(a))
            except Unknown as unknown:
                a.missed.add(unknown.name)
                waiting = a.unreadable.get(unknown.name)
                if waiting and isinstance(waiting.cause, str):
                    raise UnknownVariable(waiting.cause) from None
                raise

        about = (code, run.__name__, origin, severity, run.__doc__ or "", hint)
        rule = Rule(*about, check, bad, fix=fix, env=env, scope="flags", covers=covers)
        return rule._replace(since=since, until=until, topic=topic)

    return declare


def _at_its_flags(a: Arguments, said: str | Problem) -> Problem:
    """Blame the flags that a message names, and then those that the rule read last."""
    if isinstance(said, Problem):
        return said
    flags = a.table.flags
    named = [flags[name].dest for name in re.findall(r"--[\w-]+", said) if name in flags]
    given = [dest for dest in dict.fromkeys([*named, *reversed(a.reads)]) if dest in a.written]
    location = next(filter(None, (a.written[dest].location for dest in given)), None)
    fields = tuple(RENAMED.get(dest, dest) for dest in given or a.reads)
    return Problem(said, fields, location=location)


def listed(flags: list[str]) -> str:
    return " and ".join(flags)
