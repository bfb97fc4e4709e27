"""The one way to the file system, so that edited or unsaved text can stand in for a file."""

import contextlib
import functools
import io
import json
import os
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from moeconf.diagnostics import Location
from moeconf.rules.files import PAST_A_LIMIT, UNREADABLE
from moeconf.syntax.limits import MAX_BYTES, Refusal
from moeconf.syntax.source import LogText, Source

STANDARD_INPUT = "-"
_BLOCK = 2**18


class Loader:
    """Reads each file of one check once."""

    def __init__(
        self,
        texts: Mapping[str, str] = {},
        *,
        download: bool = False,
        logs: Mapping[str, LogText] = {},
    ) -> None:
        """`texts` are taken as the contents of those paths, whether the files exist or not."""
        self.logs = dict(logs)
        """Those that have been scanned, which takes time, and for a pipe works only once."""
        self._pipes: dict[str, _Pipe] = {}
        self._texts = {os.path.realpath(path): text for path, text in texts.items()}
        self.sources: dict[str, Source] = {}
        """The files read so far, the first first."""
        self.stored: dict[str, str] = {}
        """Their texts with the line ends that they came with."""
        self.downloads: dict[str, str | Refusal] | None = {} if download else None
        """Each download so far, with its path or its failure. None forbids the network."""
        self.checkpoints: dict[Any, Any] = {}
        """What has been found in checkpoints' folders, which no edit of a text changes."""

    def with_texts(self, texts: Mapping[str, str]) -> "Loader":
        """A loader for another check, in which the other files are as this one read them."""
        loader = Loader({**self._texts, **self.stored, **texts}, logs=self.logs)
        loader.downloads, loader.checkpoints = self.downloads, self.checkpoints
        return loader

    def read(self, path: str) -> Source:
        if path not in self.sources:
            text = self._text_given_for(path)
            if text is None:
                text = _decoded(path, self.head(path))
            _check_size(path, len(text))
            if "\0" in text:
                raise Refusal(UNREADABLE, f"{path} is binary, not text")
            self.stored[path] = text
            self.sources[path] = Source(path, re.sub("\r\n?", "\n", text))
        return self.sources[path]

    def head(self, path: str) -> bytes:
        """The bytes of a file, up to one past the limit of `read`."""
        if (text := self._text_given_for(path)) is not None:
            return text[: MAX_BYTES + 1].encode(errors="replace")
        with _refusing(path):
            if pipe := self._pipe(path):
                return pipe.head
            with open(path, "rb") as file:
                return file.read(MAX_BYTES + 1)

    def blocks(self, path: str) -> Iterator[bytes]:
        """All the bytes of a file of any size."""
        with _refusing(path), self._opened(path) as (head, rest):
            for stream in (io.BytesIO(head), rest):
                yield from iter(functools.partial(stream.read, _BLOCK), b"")

    def open_binary(self, path: str) -> BinaryIO:
        """A regular file, to seek in. Raises `OSError`, and never waits for a pipe or a device."""
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError("it is no regular file")
        return open(path, "rb")

    def stamp_of(self, path: str) -> tuple[object, ...]:
        """What changes when a file does. Raises `OSError`."""
        status = os.stat(path)
        return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns

    @contextlib.contextmanager
    def _opened(self, path: str) -> Iterator[tuple[bytes, BinaryIO]]:
        if (text := self._text_given_for(path)) is not None:
            yield text.encode(errors="replace"), io.BytesIO()
        elif pipe := self._pipe(path):
            yield pipe.head, pipe.take_rest()
        else:
            with open(path, "rb") as file:
                yield b"", file

    def _pipe(self, path: str) -> "_Pipe | None":
        """None for a regular file."""
        if path == STANDARD_INPUT:
            return _standard_input(sys.stdin.buffer if sys.stdin else io.BytesIO())
        if path not in self._pipes and not os.path.isfile(path):
            self._pipes[path] = _Pipe(open(path, "rb"), is_ours=True)  # noqa: SIM115
        return self._pipes.get(path)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path) or self._text_given_for(path) is not None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def may_list(self, folder: str) -> bool:
        return os.access(folder, os.R_OK | os.X_OK)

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


class _Pipe:
    """It can be read only once, but its start is asked for several times."""

    def __init__(self, stream: BinaryIO, *, is_ours: bool = False) -> None:
        if is_ours:
            weakref.finalize(self, stream.close)
        self.head = stream.read(MAX_BYTES + 1)
        self._rest: BinaryIO | None = stream

    def take_rest(self) -> BinaryIO:
        if len(self.head) <= MAX_BYTES:
            return io.BytesIO()
        rest, self._rest = self._rest, None
        if rest is None:
            raise OSError("it is a pipe, and has been read once")
        return rest


@contextlib.contextmanager
def _refusing(path: str) -> Iterator[None]:
    try:
        yield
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
def _standard_input(stream: BinaryIO) -> _Pipe:
    """A command may check its FILE several times, each with a loader of its own."""
    return _Pipe(stream)
