"""Open the small files of a checkpoint, and refuse them in one way."""

import codecs
import contextlib
from collections.abc import Iterator
from typing import BinaryIO

from moeconf.rules.saved import DAMAGED_FILE, NOT_READ
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader


@contextlib.contextmanager
def opened(path: str, loader: Loader) -> Iterator[BinaryIO]:
    try:
        with loader.open_binary(path) as file:
            yield file
    except OSError as error:
        raise Refusal(NOT_READ, f"cannot read {path}: {error.strerror or error}") from None


def contents(path: str, loader: Loader, most: int) -> bytes:
    with opened(path, loader) as file:
        if (size := loader.size_of(path)) > most:
            raise too_large(path, most)
        return file.read(size)


def too_large(what: str, most: int) -> Refusal:
    message = f"{what} is larger than the limit of {most // 2**20:,} MiB, and was not read"
    return Refusal(NOT_READ, message, hint="No real one comes near the limit: check the file.")


def damaged(what: str, fault: str) -> Refusal:
    return Refusal(DAMAGED_FILE, f"{what} {fault}")


def unmarked_text(data: bytes) -> str:
    """As Megatron reads its text files. Raises `ValueError`."""
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it starts with a byte-order mark")
    if b"\0" in data:
        raise ValueError("it holds zero bytes, as UTF-16 or a damaged file does")
    return data.decode()
