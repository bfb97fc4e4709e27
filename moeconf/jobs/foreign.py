"""The one refusal of a file that is not moeconf's to read: what it is, and what to do instead."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from moeconf.config.catalog import OWNERS, declared
from moeconf.config.plain import shorten
from moeconf.diagnostics import Diagnostic
from moeconf.readers.coverage import Coverage
from moeconf.readers.misplaced import is_unmistakable
from moeconf.readers.values import FIELDS
from moeconf.rules.files import NOT_A_CONFIG, SHELL_SCRIPT
from moeconf.syntax.commands import Command, without_comments
from moeconf.syntax.document import Path
from moeconf.syntax.limits import Refusal, Unrelated
from moeconf.syntax.source import Source
from moeconf.trainers import others

_ALL_THE_SAME = (
    "To check the job all the same, run `moeconf validate` on its log, if that has Megatron's "
    "table of arguments. Or add `import moeconf; moeconf.load(config)` to its Python, where "
    "`config` is Megatron's TransformerConfig or its parsed arguments."
)
_IF_IT_IS_A_JOB = (
    "If it describes a Megatron job, run `moeconf validate` on that job's log, or add "
    "`import moeconf; moeconf.load(config)` where its Python has Megatron's TransformerConfig."
)
_WITHOUT_MEGATRON = (
    "It does not train with Megatron Core, so no log or Python object of it can be checked. To "
    "check its model for Megatron, give `moeconf validate` the model's config.json, with --set."
)
_FOR_BRIDGE = (
    "To check the job all the same, give `moeconf validate` the script that launches it, or the "
    "run_config.yaml that it saves. Or add `import moeconf; moeconf.load(config)` to it, where "
    "`config` is the ConfigContainer. Its log has no table of arguments to check."
)
_MOST_NAMED = 3


def of_mapping(coverage: Coverage) -> Refusal:
    """For a file of which too little was understood."""
    document = coverage.document
    other = others.by_keys(document.root.keys())
    holders = _holders_of_fields(document.root)
    if other is None and (refusal := _fields_one_level_down(coverage)):
        return refusal
    if other:
        what = f"this seems to be a config of {other.name}, which moeconf does not read"
    elif holders:
        what = "this seems to be a config of a trainer that moeconf does not read"
    else:
        what = "this is no config that moeconf reads"
    strange = [_dotted(path) for path in coverage.strange_paths[:_MOST_NAMED]]
    if coverage.known:
        total = coverage.known + coverage.strange
        cause = f"it knows {coverage.known} of {total:,} settings, and not {', '.join(strange)}"
    else:
        cause = f"it knows none of the {len(coverage.strange_paths):,} keys"
    if holders:
        cause += f"; Megatron's settings stand below {', '.join(holders)}"
    location = document.location(*coverage.strange_paths[0]) if strange else None
    message = f"{what}: {cause}"
    return Unrelated(NOT_A_CONFIG, message, location, _hint(other, is_a_job=bool(holders)))


def _fields_one_level_down(coverage: Coverage) -> Refusal | None:
    """A flat config that is only indented below a key is ours, and has a mistake."""
    root = coverage.document.root
    if coverage.known or len(coverage.strange_paths) != 1:
        return None
    key = coverage.strange_paths[0][0]
    section = root[key]
    if not isinstance(section, dict) or 2 * len(section.keys() & FIELDS.keys()) <= len(section):
        return None
    message = f"the fields stand below {shorten(str(key))!r}, where they are not read"
    hint = "Move them to the top level of the file."
    return Refusal(NOT_A_CONFIG, message, coverage.document.location(key), hint)


def of_python(source: Source) -> Unrelated:
    code = without_comments(source.text)
    other = others.by_code(code)
    if other is None and others.is_for_bridge(code):
        message = "this is Python for Megatron Bridge, and moeconf neither runs nor reads Python"
        return Unrelated(NOT_A_CONFIG, message, hint=_FOR_BRIDGE)
    whose = f", and seems to be for {other.name}" if other else ""
    message = f"this is Python, which moeconf neither runs nor reads{whose}"
    return Unrelated(NOT_A_CONFIG, message, hint=_hint(other, mentions_megatron(code)))


def of_toml(source: Source) -> Unrelated:
    other = others.by_code(source.text)
    whose = f", and seems to be for {other.name}" if other else ""
    message = f"this is TOML, in which moeconf reads no job{whose}"
    return Unrelated(NOT_A_CONFIG, message, hint=_hint(other, is_a_job=False))


def of_script(
    found: Diagnostic, source: Source, commands: Sequence[Command], is_all_seen: bool
) -> Refusal:
    """Add to the finding that a script starts no job. Where part of it is unseen, one may hide."""
    given = [f"{each.program} {' '.join(word.text for word in each.words)}" for each in commands]
    other = others.by_code("\n".join([*given, without_comments(source.text)]))
    if other is None and found.location:  # it exits before it comes to any launch
        return Refusal.of(found)
    takers = [each for each in commands if any(_sets_a_field(word.text) for word in each.words)]
    message = found.message
    if other:
        message = f"this seems to launch {other.name}, which moeconf does not read; {message}"
    elif takers:
        message = f"this seems to launch a trainer that moeconf does not read; {message}"
    location = takers[0].location if takers else found.location
    hint = _hint(other, is_a_job=bool(takers))
    if other or is_all_seen:
        return Unrelated(SHELL_SCRIPT, message, location, hint)
    return Refusal(SHELL_SCRIPT, message, location, f"{found.hint} {hint}")


def mentions_megatron(text: str) -> bool:
    """Short names, such as `bf16` and `num_layers`, are anyone's."""
    telling = {name for name in OWNERS if name.count("_") > 1 and not declared(name).extension}
    text = text.replace("-", "_").lower()
    return "megatron" in text or not telling.isdisjoint(re.findall(r"[a-z]\w+", text))


def _hint(other: others.Other | None, is_a_job: bool) -> str:
    if other and not other.runs_megatron:
        return _WITHOUT_MEGATRON
    return _ALL_THE_SAME if other or is_a_job else _IF_IT_IS_A_JOB


def _sets_a_field(word: str) -> bool:
    name = word.partition("=")[0].rpartition(".")[2].lstrip("+-").replace("-", "_")
    return name in FIELDS and is_unmistakable(name)


def _holders_of_fields(root: dict[Any, Any]) -> list[str]:
    """The first few sections that have a setting which can only be Megatron's."""
    holders: dict[str, None] = {}
    for path in _paths(root, ()):
        if path[:-1] and _sets_a_field(str(path[-1])):
            holders[_dotted(path[:-1])] = None
        if len(holders) == _MOST_NAMED:
            break
    return list(holders)


def _paths(section: dict[Any, Any], above: Path) -> Iterator[Path]:
    for key, value in section.items():
        yield (*above, key)
        if isinstance(value, dict) and len(above) < 8:
            yield from _paths(value, (*above, key))


def _dotted(path: Path) -> str:
    return shorten(".".join(map(str, path)))
