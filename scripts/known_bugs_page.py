"""Write the list in docs/known-bugs.md: python -m scripts.known_bugs_page"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moeconf.model.trainer_stack import ADAPTERS
from moeconf.rules.bugs.declare import EVIDENCE as SOURCES
from moeconf.rules.declare import KNOWN_BUG, Rule
from moeconf.rules.reference import flow, reason, sorted_rules, title
from scripts.evidence import EVIDENCE, rows_of
from scripts.reproduce_bugs.cases import CASES, avoided

PAGE = Path(__file__).parents[1] / "docs" / "known-bugs.md"
MARKER = "<!-- Generated from here on by python -m scripts.known_bugs_page -->\n"
RECORD = EVIDENCE / "known-bugs.jsonl"
_SECTIONS = {
    "0": "Gradients and updates",
    "1": "The gradient norm",
    "2": "The weight of a side loss",
    "3": "Megatron Bridge's LoRA",
}


def updated_page() -> str:
    bugs = [rule for rule in sorted_rules() if KNOWN_BUG in rule.tags]
    blocks = []
    for digit, heading in _SECTIONS.items():
        blocks.append(f"## {heading}")
        for rule in bugs:
            if rule.code[3] == digit:
                blocks += _section(rule)
    written, marker, _ = PAGE.read_text("utf-8").partition(MARKER)
    return f"{written}{marker}\n" + "\n\n".join(blocks) + "\n"


def _section(rule: Rule) -> Iterator[str]:
    source = SOURCES[rule.code]
    yield f"### {rule.code}"
    yield f"**{title(rule)}**. {reason(rule)}"
    yield rule.hint
    lines = ", ".join(f"{line} in {release}" for release, line in source.lines.items())
    facts = [f"Source: `{source.file}`, at line {lines}."]
    if rule.span:
        facts.insert(0, f"Releases: {rule.span}.")
    if source.report:
        owner, name, _, number = source.report.split("/")
        facts.append(f"Upstream: [{owner}/{name}#{number}](https://github.com/{source.report}).")
    yield "\n".join(f"- {fact}" for fact in [*facts, *_reproduction(rule)])


def _reproduction(rule: Rule) -> Iterator[str]:
    name = next((name for name, case in CASES.items() if case.shows == rule.code), None)
    if name is None:
        yield "Not reproduced: this rests on the source and the report."
        return
    yield f'Case "{name}": {_outcomes(name, rule)}.'
    if way_out := CASES[name].way_out:
        yield f"With `{flow(way_out)[1:-1]}`: {_outcomes(avoided(name), rule)}."


def _outcomes(name: str, rule: Rule) -> str:
    """What the case gave, with the releases that gave the same side by side."""
    releases: dict[str, list[str]] = {}
    for row in rows_of(RECORD):
        if row["case"] == name and _minor(row, _package(rule)) in SOURCES[rule.code].lines:
            release = _release(row, rule)
            same = releases.setdefault(_outcome(row), [])
            if release not in same:
                same.append(release)
    if list(releases) == ["right"]:
        return "right"
    return "; ".join(f"{outcome} in {', '.join(each)}" for outcome, each in releases.items())


def _package(rule: Rule) -> str:
    return "bridge" if rule.scope == ADAPTERS else "megatron"


def _minor(row: dict[str, Any], package: str) -> str:
    return ".".join(row[package].split(".")[:2])


def _release(row: dict[str, Any], rule: Rule) -> str:
    release = _minor(row, _package(rule))
    if "transformer_engine" in (rule.env or {}).get("versions", ()):
        return f"{release} (TE {_minor(row, 'engine')})"
    return release


def _outcome(row: dict[str, Any]) -> str:
    case = CASES[row["case"]]
    if case.has_wrong_update(row):
        return f"update off by {row['error']:.0%} ({row['size']:.2f} times as long)"
    if case.has_wrong_norm(row):
        return f"norm {row['norm']:.3f} times the true one"
    return "right"


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
