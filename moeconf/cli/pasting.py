"""Changes to a job's file, one setting a line, in the syntax of the place where they go."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from moeconf.checking import Checked
from moeconf.readers.changes import Change, SetEntry, SetFlag, SetKey, SetOverride
from moeconf.readers.spelling import lines_to_paste, spelt
from moeconf.syntax.shell.results import ScriptLaunch


def settings_to_paste(changes: Iterable[Change], checked: Checked) -> list[str]:
    """What cannot be pasted, such as a removal, comes first and as a comment."""
    launch = next(job.launch for job in checked.jobs if job.name == checked.job)
    comments, keys, words = [], [], []
    for change in _with_whole_objects(changes, checked, launch):
        if isinstance(change, SetFlag | SetOverride):
            words.append(spelt(change))
        elif isinstance(change, SetKey) and change.file is None:
            keys.append(change)
        else:
            comments.append(f"# {spelt(change)}")
    is_command = launch is not None and bool(launch.started.command.program)
    return [*comments, *lines_to_paste(keys), *(continued(words) if is_command else words)]


def continued(lines: Sequence[str]) -> list[str]:
    """As the lines of one shell command."""
    return [f"{line} \\" for line in lines[:-1]] + list(lines[-1:])


def _with_whole_objects(
    changes: Iterable[Change], checked: Checked, launch: ScriptLaunch | None
) -> Iterator[Change]:
    """A key or flag that holds JSON is replaced as a whole, so it keeps the entries that it has."""
    entries: dict[SetKey | SetFlag, list[SetEntry]] = {}
    for change in changes:
        if isinstance(change, SetEntry):
            entries.setdefault(change.holder, []).append(change)
        else:
            yield change
    for holder, new in entries.items():
        if isinstance(holder, SetKey):
            held = _held_by_key(holder, checked)
        else:
            held = _held_by_flag(holder, launch)
        if isinstance(held, dict):  # a section of the YAML
            assert isinstance(holder, SetKey)
            yield from (SetKey((*holder.keys, entry.key), entry.value) for entry in new)
        elif (old := _as_object(held)) is None:
            yield from new
        else:
            text = json.dumps(old | {entry.key: entry.value for entry in new})
            if isinstance(holder, SetKey):
                yield holder._replace(value=text)
            else:
                yield holder._replace(values=(text,))


def _held_by_key(holder: SetKey, checked: Checked) -> Any:
    """None if it stands in another file."""
    if holder.file or checked.opened is None:
        return None
    held = checked.opened.file.document.root
    for key in holder.keys:
        held = held.get(key) if isinstance(held, dict) else None
    return "{}" if held is None else held


def _held_by_flag(holder: SetFlag, launch: ScriptLaunch | None) -> str | None:
    if launch is None:
        return None
    held: str | None = "{}"
    words = launch.started.command.words
    for word, following in itertools.zip_longest(words, words[1:]):
        name, equals, joined = word.text.partition("=")
        if name in (holder.name, *holder.other_names):
            value = word if equals else following
            if value is None or value.unknown:
                return None
            held = joined if equals else value.text
    return held


def _as_object(text: Any) -> dict[str, Any] | None:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    return None
