"""From a path to text."""

import functools
import json
import os
import re
import sys
from typing import BinaryIO, NamedTuple

from moeconf.diagnostics import Location
from moeconf.formats.limits import MAX_BYTES, Refusal
from moeconf.rules.files import PAST_A_LIMIT, UNREADABLE

STANDARD_INPUT = "-"
_LINE_BREAK = "[\n\x85\u2028\u2029]"  # as YAML counts lines


class Source(NamedTuple):
    path: str
    text: str

    def lines(self) -> list[str]:
        return re.split(_LINE_BREAK, self.text)

    def locate(self, offset: int) -> Location:
        lines = re.split(_LINE_BREAK, self.text[:offset])
        return Location(self.path, len(lines), len(lines[-1]) + 1)


def read_source(path: str) -> Source:
    """Read a file, standard input, or the config.json of a model's folder."""
    if os.path.isfile(inside := os.path.join(path, "config.json")) and os.path.isdir(path):
        path = inside
    try:
        if path == STANDARD_INPUT:
            data = _drain(sys.stdin.buffer) if sys.stdin else b""
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Refusal(UNREADABLE, f"cannot read {path}: {cause}", hint="Check the path.") from None
    if len(data) > MAX_BYTES:
        raise Refusal(PAST_A_LIMIT, f"{path} is larger than the limit of 2 MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        location = Location(path, data.count(b"\n", 0, error.start) + 1, 1)
        raise Refusal(UNREADABLE, f"{path} is binary, or text but not UTF-8", location) from None
    if "\0" in text:
        raise Refusal(UNREADABLE, f"{path} is binary, not text")
    return Source(path, re.sub("\r\n?", "\n", text))


@functools.lru_cache(maxsize=1)
def _drain(stream: BinaryIO) -> bytes:
    """A stream can be read only once, but a command may check its FILE several times."""
    return stream.read(MAX_BYTES + 1)
