"""List the models that are known by name, or show one."""

import argparse
import itertools
import json
from collections.abc import Iterator
from typing import Any

from moeconf.cli.output import table
from moeconf.config.plain import show
from moeconf.config.suggestions import suggest
from moeconf.readers.catalogue import Entry, entries, look_up


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="NAME", help="a name, hub id or folder, or part of some names"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    wanted = (args.name or "").strip()
    exact, known = look_up(wanted), entries()
    listed = [exact] if exact else [e for e in known if wanted.lower() in e.name.lower()]
    if not listed:
        meant = suggest(wanted.rstrip("/").rpartition("/")[2], [entry.name for entry in known])
        advice = f"the nearest is {meant}" if meant else "`moeconf models` lists them all"
        args.parser.error(f"the catalogue has no model {show(wanted)}; {advice}")
    if args.format == "json":
        print(json.dumps({"models": [_as_json(entry) for entry in listed]}, indent=2))
    else:
        print("\n".join(line.rstrip() for line in (_details(exact) if exact else _list(listed))))
    return 0


def _list(listed: list[Entry]) -> Iterator[str]:
    rows = [("name", "family", "parameters", "suffixes")]
    by_name = sorted(listed, key=lambda entry: entry.base.lower())
    for base, group in itertools.groupby(by_name, key=lambda entry: entry.base):
        variants = list(group)
        suffixes = " ".join(entry.suffix for entry in variants if entry.suffix)
        rows.append((base, variants[0].family, _rounded(variants[0].parameters), suffixes))
    return table(rows, "<<><")


def _rounded(count: int | str) -> str:
    return count if isinstance(count, str) else f"{count / 1e9:.1f}B"


def _details(entry: Entry) -> Iterator[str]:
    count = entry.parameters if isinstance(entry.parameters, str) else f"{entry.parameters:,}"
    yield f"{entry.name}, by {entry.owner}: {count} parameters as published"
    yield from _keys(entry.config, indent="  ")
    if entry.open:
        yield f"Not confirmed, and left open: {', '.join(sorted(entry.open))}"
    yield "Sources:"
    yield from (f"  {source}" for source in entry.sources.values())


def _keys(config: dict[str, Any], indent: str) -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from _keys(value, indent + "  ")
        else:
            yield f"{indent}{key}: {value if isinstance(value, str) else json.dumps(value)}"


def _as_json(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "owner": entry.owner,
        "family": entry.family,
        "parameters": entry.parameters,
        "encoder_parameters": entry.encoder_parameters,
        "config": entry.config,
        "open": sorted(entry.open),
        "sources": list(entry.sources.values()),
    }
