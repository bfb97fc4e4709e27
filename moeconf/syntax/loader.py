"""The one way to the file system, so that edited or unsaved text can stand in for a file."""

import functools
import json
import os
import re
import sys
from collections.abc import Mapping
from typing import BinaryIO

from moeconf.diagnostics import Location
from moeconf.rules.files import PAST_A_LIMIT, UNREADABLE
from moeconf.syntax.limits import MAX_BYTES, Refusal
from moeconf.syntax.source import Source

STANDARD_INPUT = "-"


class Loader:
    """Reads each file of one check once."""

    def __init__(self, texts: Mapping[str, str] = {}, *, download: bool = False) -> None:
        """`texts` are taken as the contents of those paths, whether the files exist or not."""
        self._texts = {os.path.realpath(path): text for path, text in texts.items()}
        self.sources: dict[str, Source] = {}
        """The files read so far, the first first."""
        self.stored: dict[str, str] = {}
        """Their texts with the line ends that they came with."""
        self.downloads: dict[str, str | Refusal] | None = {} if download else None
        """Each download so far, with its path or its failure. None forbids the network."""

    def with_texts(self, texts: Mapping[str, str]) -> "Loader":
        """A loader for another check, in which the other files are as this one read them."""
        loader = Loader({**self._texts, **self.stored, **texts})
        loader.downloads = self.downloads
        return loader

    def read(self, path: str) -> Source:
        if path not in self.sources:
            text = self._text_given_for(path)
            if text is None:
                text = _decoded(path, _bytes_of(path))
            _check_size(path, len(text))
            if "\0" in text:
                raise Refusal(UNREADABLE, f"{path} is binary, not text")
            self.stored[path] = text
            self.sources[path] = Source(path, re.sub("\r\n?", "\n", text))
        return self.sources[path]

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path) or self._text_given_for(path) is not None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def exists(self, path: str) -> bool:
        return os.path.exists(path) or self._text_given_for(path) is not None

    def size_of(self, path: str) -> int:
        if (text := self._text_given_for(path)) is not None:
            return len(text)
        try:
            return os.path.getsize(path)
        except (OSError, ValueError):
            return 0

    def names_in(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except (OSError, ValueError):
            return []

    def _text_given_for(self, path: str) -> str | None:
        if not self._texts or "\0" in path:
            return None
        return self._texts.get(os.path.realpath(path))


def _bytes_of(path: str) -> bytes:
    try:
        if path == STANDARD_INPUT:
            return _drain(sys.stdin.buffer) if sys.stdin else b""
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Refusal(UNREADABLE, f"cannot read {path}: {cause}", hint="Check the path.") from None


def _decoded(path: str, data: bytes) -> str:
    _check_size(path, len(data))
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        location = Location(path, data.count(b"\n", 0, error.start) + 1, 1)
        raise Refusal(UNREADABLE, f"{path} is binary, or text but not UTF-8", location) from None


def _check_size(path: str, size: int) -> None:
    if size > MAX_BYTES:
        raise Refusal(PAST_A_LIMIT, f"{path} is larger than the limit of 2 MiB")


@functools.lru_cache(maxsize=1)
def _drain(stream: BinaryIO) -> bytes:
    """A stream can be read only once, but a command may check its FILE several times."""
    return stream.read(MAX_BYTES + 1)
