"""Findings as text for a terminal, as JSON, and as GitHub annotations."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from moeconf.checking import Checked
from moeconf.config.subject import Need
from moeconf.config.versions import USUAL
from moeconf.diagnostics import Diagnostic, Location
from moeconf.readers.spelling import lines_to_paste
from moeconf.syntax.loader import STANDARD_INPUT

_COLOURS = {"error": "1;31", "warning": "1;33", "ok": "1;32", "place": "1", "faint": "2"}
_EXCERPT_WIDTH = 100
_MOST_NAMES = 5


def printable(text: str) -> str:
    """Escape whatever a terminal or a log would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def paint(text: str, role: str, stream: TextIO) -> str:
    if not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[{_COLOURS[role]}m{text}\x1b[0m"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def distinct(checked: Checked) -> list[Diagnostic]:
    """The findings, less a warning of Megatron's whose advice an error gives too."""
    advised = {found.hint for found in checked.report.errors}
    return [
        found
        for found in checked.report.diagnostics
        if not (
            found.severity == "warning" and found.origin == "megatron" and found.hint in advised
        )
    ]


def place_of(found: Diagnostic, checked: Checked, stream: TextIO) -> str:
    path, *position = found.location or (checked.path,)
    return paint(":".join([name_of(path), *map(str, position)]), "place", stream)


def print_findings(
    checked: Checked, stream: TextIO, not_applied: Mapping[Diagnostic, str] = {}
) -> None:
    """Print each finding with its line, its hint, its fix, and why `--fix` left that."""
    lines = {path: source.lines() for path, source in checked.sources.items()}
    for found in distinct(checked):
        path, place = (found.location or (checked.path,))[0], place_of(found, checked, stream)
        label = paint(f"{found.severity} {found.code}", found.severity, stream)
        print(f"{place}: {label}: {printable(found.message)}", file=stream)
        if found.location and found.location.line <= len(lines.get(path, ())):
            _print_excerpt(lines[path][found.location.line - 1], found.location, stream)
        for advice in advice_for(found, checked):
            print(f"  {printable(advice)}", file=stream)
        if found in not_applied:
            print(f"  not applied: {printable(not_applied[found])}", file=stream)
        print(file=stream)


def _print_excerpt(line: str, location: Location, stream: TextIO) -> None:
    column = location.column - 1
    start = 0 if column < _EXCERPT_WIDTH // 2 else column - 20
    line = line.replace("\t", " ")
    before = ("..." if start else "") + printable(line[start:column])
    after = printable(line[column : start + _EXCERPT_WIDTH])
    after += "..." if len(line) > start + _EXCERPT_WIDTH else ""
    gutter = f"{location.line:>5} |"
    print(paint(gutter, "faint", stream), before + after, file=stream)
    print(paint("|".rjust(len(gutter)), "faint", stream), " " * len(before) + "^", file=stream)


def advice_for(found: Diagnostic, checked: Checked) -> Iterator[str]:
    yield f"hint: {found.hint}"
    lines = lines_to_paste(checked.fixes.changes_for(found))
    if len(lines) == 1:
        yield f"fix: {lines[0]}"
    elif lines:
        yield from ["fix:", *(f"  {line}" for line in lines)]


def print_verdict(checked: Checked, passed: bool, stream: TextIO, verbose: bool = False) -> None:
    """Print one line of verdict, and one for what it does not cover. `verbose` spells that out."""
    tallies = Counter(found.severity for found in distinct(checked))
    tally = ", ".join(count(number, noun) for noun, number in sorted(tallies.items()))
    verdict = paint("ok", "ok", stream) if passed else paint("failed", "error", stream)
    if checked.env.megatron or checked.megatron != USUAL:
        verdict += f" on Megatron {checked.megatron}"
    if models := list(dict.fromkeys(checked.report.matched_by_name.values())):
        verdict += f" with the model matched by name to {_listed(models)}"
    verdict += f" ({tally})" if tally else ""
    if ignored := list(dict.fromkeys(found.code for found in checked.report.ignored)):
        verdict += f", with {_listed(ignored)} ignored"
    if binding := sorted(checked.ignored.intersection(e.code for e in checked.report.errors)):
        verdict += f", and {_listed(binding)} cannot be ignored"
    if checked.report.ok and checked.report.missing:
        verdict += printable(f", but the check is partial: {what_to_give(checked)}")
    print(f"{name_of(checked.path)}: {verdict}", file=stream)
    for remark in remarks(checked) if verbose else _footer(checked):
        print(paint(f"  {printable(remark)}", "faint", stream), file=stream)


def what_to_give(checked: Checked) -> str:
    """What would complete a partial check."""
    missing = checked.report.missing
    return f"give {_listed([*missing])} with {_listed(list(dict.fromkeys(missing.values())))}"


def _listed(names: list[str], joint: str = "and") -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[:_MOST_NAMES], f"{len(names) - _MOST_NAMES} more"]
    return f" {joint} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _footer(checked: Checked) -> list[str]:
    """At most one line."""
    unchecked, parts = checked.report.unchecked, []
    if unchecked:
        needs = map(Need.of_key, unchecked)
        options = dict.fromkeys(each for need in needs for each in _options_for(need, checked))
        rules = count(len({code for codes in unchecked.values() for code in codes}), "rule")
        parts.append(f"not checked without {_listed(list(options), 'or')}: {rules}")
    if checked.notes:
        parts.append(f"--verbose shows {count(len(checked.notes), 'note')}")
    return ["; ".join(parts)] if parts else []


def remarks(checked: Checked) -> Iterator[str]:
    """The ignored errors, what was not checked for lack of which option, and the reader's notes."""
    for found in checked.report.ignored:
        yield f"ignored error {found.code}: {found.message}"
    unchecked = checked.report.unchecked
    causes_by_option: dict[str, list[str]] = {}
    for cause in unchecked:
        option = " or ".join(_options_for(Need.of_key(cause), checked))
        causes_by_option.setdefault(option, []).append(cause)
    for option, causes in causes_by_option.items():
        rules = count(len({code for cause in causes for code in unchecked[cause]}), "rule")
        names = [Need.of_key(cause).name for cause in causes]
        listed = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
        about = "" if causes in (["gpus"], ["device"]) else f" ({listed})"
        yield f"not checked without {option}: {rules}{about}"
    for note in checked.notes:
        yield f"note: {note}"


def _options_for(need: Need, checked: Checked) -> list[str]:
    """Any one of them would supply it."""
    if need.kind == "version":
        return ["--version-of"]
    if need.kind == "variable":
        return ["--var"]
    if need.name == "device" and checked.env.device:
        return ["a GPU's model in --device"]
    if need.name in ("gpus", "device"):
        return [f"--{need.name}"]
    return ["--set"] if "num_layers" in checked.report.values else ["--model", "--set"]


def as_json(checked: Checked, passed: bool) -> dict[str, Any]:
    return {
        "path": checked.path,
        "ok": passed,
        "complete": checked.report.complete,
        "missing": checked.report.missing,
        "matched_by_name": checked.report.matched_by_name,
        "megatron": checked.megatron,
        "diagnostics": [_as_json(found, checked) for found in checked.report.diagnostics],
        "ignored": [_as_json(found, checked) for found in checked.report.ignored],
        "unchecked": checked.report.unchecked,
        "notes": checked.notes,
    }


def _as_json(found: Diagnostic, checked: Checked) -> dict[str, Any]:
    return {name: value for name, value in vars(found).items() if name != "end"} | {
        "location": found.location and found.location._asdict(),
        "edits": [edit.as_json() for edit in checked.fixes.edits_for(found)],
    }


def annotations(checked: Checked) -> Iterator[str]:
    """One workflow command for each finding, which GitHub shows on the line in the diff."""
    for found in distinct(checked):
        place = found.location or (checked.path,)
        properties = dict(zip(("file", "line", "col"), place, strict=False)) | {"title": found.code}
        listed = ",".join(
            f"{key}={_escaped(str(value)).replace(':', '%3A').replace(',', '%2C')}"
            for key, value in properties.items()
        )
        text = "%0A".join(map(_escaped, [found.message, *advice_for(found, checked)]))
        yield f"::{found.severity} {listed}::{text}"


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25")


def name_of(path: str) -> str:
    if path == STANDARD_INPUT:
        return "<stdin>"
    # GitHub runs any line of a log that begins with two colons.
    return printable(f"./{path}" if path.lstrip().startswith("::") else path)


def table(rows: Sequence[Sequence[str]], alignment: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map("{:{}{}}".format, row, alignment, widths))
