"""The --megatron option, and what changes between the releases that it names."""

import argparse
import re
import sys
from collections.abc import Iterator
from typing import Any

from moeconf.checking import Checked
from moeconf.config.plain import show
from moeconf.config.typecheck import VERSION_TEXT
from moeconf.config.versions import MINORS, Minor, is_known, minor_of

MEGATRON_HELP = f"the release of Megatron, {MINORS[0]} to {MINORS[-1]}"


def megatron_version(text: str) -> str:
    if not re.fullmatch(VERSION_TEXT, text):
        raise argparse.ArgumentTypeError(f"{text!r} is no version; write one such as {MINORS[-1]}")
    return text


def add_release_option(parser: argparse.ArgumentParser) -> None:
    """For a command without a FILE."""
    parser.add_argument("--megatron", metavar="VERSION", type=megatron_version, help=MEGATRON_HELP)


def chosen_release(args: argparse.Namespace) -> Minor | None:
    if args.megatron is None:
        return None
    minor = minor_of(args.megatron)
    if not is_known(args.megatron):
        print(f"warning: {minor} is the nearest to {args.megatron} that is known", file=sys.stderr)
    return minor


def changes(before: Checked, after: Checked) -> dict[str, Any]:
    """What an upgrade does to a file: its new errors, and the unset fields that change value."""
    old, new = before.report.values, after.report.values
    known = {(found.code, found.fields) for found in before.report.errors}
    shared = (name for name in old if name in new and name != "megatron_version")
    return {
        "path": after.path,
        "from": before.megatron,
        "to": after.megatron,
        "new_errors": [e.code for e in after.report.errors if (e.code, e.fields) not in known],
        "values": {
            name: [old[name], new[name]]
            for name in shared
            if old[name] != new[name] and name not in after.given
        },
    }


def change_lines(change: dict[str, Any]) -> Iterator[str]:
    errors = ", ".join(dict.fromkeys(change["new_errors"]))
    news = f"new errors: {errors}" if errors else "no new error"
    yield f"from {change['from']} to {change['to']}: {news}"
    for name, (old, new) in change["values"].items():
        yield f"  {name} is not set, and changes from {show(old)} to {show(new)}"
