"""Hand each launch of a script to its trainer's reader, and add what the script itself says."""

import os
import re
from collections.abc import Iterable

from moeconf.diagnostics import Location
from moeconf.formats import command_reader_for
from moeconf.formats.commands import Command, remedy
from moeconf.formats.limits import OtherEngine, Refusal
from moeconf.formats.reading import File, Gap, ListedVariables, Place, Reading
from moeconf.formats.shell.cuts import odd_spaces
from moeconf.formats.shell.interpreter import Started, Unread
from moeconf.formats.shell.script import Script, follow
from moeconf.formats.source import Source
from moeconf.rules.files import PAST_A_LIMIT, SHELL_SCRIPT

MAX_JOBS = 32
_MOST_NAMES = 8
# Files that prepare an interpreter or a driver, and say nothing about a job.
_SETS_UP = re.compile(r"activate|\.\w+rc$|profile|conda|set_?env|setvars|modules?\b")


def read_script(source: Source, file: File) -> list[Reading]:
    script = follow(source, file)
    launches = _launches(script)
    if not launches:
        raise _no_launch(script, source)
    readings, others = [], []
    for number, started in enumerate(launches, 1):
        read = command_reader_for(started.command)
        assert read
        try:
            jobs = read(started.command, file)
        except OtherEngine as other:
            others.append((_line(started.command.location, source), other))
            continue
        for reading in jobs:
            _add_launch(reading, started, file)
            _add_script(reading, script, source)
            reading.gaps = _shortened(reading.gaps)
            if launches[1:]:
                name = f"launch {number} ({_line(started.command.location, source)})"
                reading.name = f"{name} {reading.name}" if reading.name else name
            readings.append(reading)
    if not readings:
        raise others[0][1]
    readings[0].notes += [f"{line}: {other.diagnostic.message}" for line, other in others]
    return readings


def _launches(script: Script) -> list[Started]:
    """The commands that a reader takes. One that a loop repeats stands once."""
    launches: dict[object, Started] = {}
    for started in script.started:
        command = started.command
        words = tuple(word.text for word in command.words)
        key = (command.program, words, command.gpus, tuple(command.variables.items()))
        if key not in launches and command_reader_for(command):
            launches[key] = started
        if len(launches) > MAX_JOBS:
            message = f"the script starts more than the limit of {MAX_JOBS} different jobs"
            raise Refusal(PAST_A_LIMIT, message, command.location, "Check one of them at a time.")
    return list(launches.values())


def _add_launch(reading: Reading, started: Started, file: File) -> None:
    command = started.command
    reading.findings[:0] = started.findings + odd_spaces(command.words)
    if reading.variables is None:
        reading.variables = ListedVariables({**(file.env.variables or {}), **command.variables})
    counted = reading.gpus or any(gap.what == "the GPU count" for gap in reading.gaps)
    if counted or file.env.gpus or command.gpus is None:
        return
    if command.gpus.unknown:
        options = remedy(command.gpus.unknown).replace("--set", "")
        reading.gaps.append(Gap("the GPU count", f"--gpus or {options}" if options else "--gpus"))
    else:
        reading.gpus = int(command.gpus.text)
        reading.places["gpus"] = Place(command.gpus.location)


def _add_script(reading: Reading, script: Script, source: Source) -> None:
    if names := [name if name.isidentifier() else f"${name}" for name in script.assumed]:
        reading.notes.append(f"taken as unset, unless --var gives them: {_listed(names, 40)}")
    for unread in list(dict.fromkeys(script.not_followed))[:_MOST_NAMES]:
        reading.notes.append(_not_read(unread, source))
        if unread.sourced and not _SETS_UP.search(unread.what):
            options = remedy(unread.causes).replace("--set", "that file in its place")
            reading.gaps.append(Gap(f"what {unread.what} sets", options))


def _shortened(gaps: list[Gap]) -> list[Gap]:
    """A script that takes everything from its arguments must not fill the verdict with flags."""
    values = [gap for gap in gaps if gap.what.startswith(("the value of", "the flags in"))]
    if len(values) <= 3:
        return gaps
    names = (name for gap in values for name in re.findall(r"--var (\w+)", gap.remedy))
    arguments = ["@" for gap in values if "arguments" in gap.remedy]
    options = remedy([*list(dict.fromkeys(names))[:_MOST_NAMES], *arguments])
    return [
        *(gap for gap in gaps if gap not in values),
        Gap(f"{len(values)} unknown words", options),
    ]


def _not_read(unread: Unread, source: Source) -> str:
    why = "cannot be worked out" if unread.causes else "was not found"
    return f"{unread.what} ({_line(unread.location, source)}) {why}, so it was not read"


def _no_launch(script: Script, source: Source) -> Refusal:
    for started in script.started:
        for found in started.findings + odd_spaces(started.command.words):
            refusal = Refusal(SHELL_SCRIPT, "")
            refusal.diagnostic = found
            return refusal
    commands = sorted((started.command for started in script.started), key=lambda c: -len(c.words))
    clauses = [f"it starts {_listed(map(_name, commands)) or 'no program'}"]
    clauses += [_not_read(unread, source) for unread in script.not_followed[:2]]
    causes = [cause for unread in script.not_followed for cause in unread.causes]
    causes += [c for command in commands for w in command.words if w.splits for c in w.unknown]
    if script.stop:
        clauses.append(f"it exits at {_line(script.stop, source)}")
        causes = ["@", *script.assumed[-2:]]
    options = remedy(list(dict.fromkeys(causes))[:3])
    hint = None if options == "--set" else f"If the launch depends on them, give {options}."
    message = f"no Megatron launch was found in {source.path}: {'; '.join(clauses)}"
    return Refusal(SHELL_SCRIPT, message, script.stop, hint)


def _name(command: Command) -> str:
    return os.path.basename(command.program)[:60]


def _line(location: Location | None, source: Source) -> str:
    if location is None or location.path == source.path:
        return f"line {location.line if location else 1}"
    return f"{location.path}:{location.line}"


def _listed(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if distinct[most:] else ""
    return ", ".join(distinct[:most]) + more
