"""Write moeconf/flags/early.json: the flags of Megatron's releases before 0.16.

    python -m scripts.generate_early_flags ../Megatron-LM        # a clone with its tags

Those parsers need libraries of their own time, so their source is read and not run. Each row is
the first and the last release of a stretch in which a flag takes the same values, and those values.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path
from typing import Any

from moeconf.config.versions import is_early
from moeconf.environment import parse_version
from moeconf.flags.declarations import parse_module
from moeconf.flags.history import EARLY_FILE
from scripts.generate_flag_table import FOLDER

PARSERS = ("megatron/training/arguments.py", "megatron/arguments.py")
OF_A_RELEASE = r"core_v\d+\.\d+\.\d+|2\d\.\d\d|v[2-9]\.\d+"


def git(clone: Path, *arguments: str) -> str:
    """Empty where a tag has no such file."""
    command = ["git", "-C", str(clone), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def early_tags(clone: Path) -> dict[str, list[str]]:
    """The tags of each release, the oldest first. Those from before megatron-core count as 0.0."""
    found: dict[str, list[str]] = {}
    tags = [tag for tag in git(clone, "tag").split() if re.fullmatch(OF_A_RELEASE, tag)]
    for tag in sorted(tags, key=lambda tag: parse_version(tag.removeprefix("core_"))):
        info = git(clone, "show", f"{tag}:megatron/core/package_info.py")
        minor = re.match(r"core_v0\.(\d+)", tag) or re.search(r"(?m)^MINOR = (\d+)", info)
        release = f"0.{minor[1] if minor else 0}"
        if is_early(release):
            found.setdefault(release, []).append(tag)
    return {release: found[release] for release in sorted(found, key=parse_version)}


def flags_at(clone: Path, tag: str) -> dict[str, dict[str, Any]]:
    text = next(filter(None, (git(clone, "show", f"{tag}:{path}") for path in PARSERS)))
    rows = {}
    for name, flag in parse_module(text).flags:
        row = {"kind": flag.kind, "nargs": flag.nargs, "choices": flag.choices}
        rows[name] = {key: value for key, value in row.items() if value is not None}
    return rows


def stretches(tables: dict[str, dict[str, Any]]) -> dict[str, list[list[Any]]]:
    found: dict[str, list[list[Any]]] = {}
    previous = None
    for release, rows in tables.items():
        for name, row in rows.items():
            of_the_flag = found.setdefault(name, [])
            if of_the_flag and of_the_flag[-1][1:] == [previous, row]:
                of_the_flag[-1][1] = release
            else:
                of_the_flag.append([release, release, row])
        previous = release
    return dict(sorted(found.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("clone", type=Path)
    clone = parser.parse_args().clone
    tables = {
        release: {name: row for tag in tags for name, row in flags_at(clone, tag).items()}
        for release, tags in early_tags(clone).items()
    }
    rows = ",\n".join(f'  "{name}": {json.dumps(row)}' for name, row in stretches(tables).items())
    text = f'{{\n "releases": {json.dumps(list(tables))},\n "flags": {{\n{rows}\n }}\n}}\n'
    (FOLDER / EARLY_FILE).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
