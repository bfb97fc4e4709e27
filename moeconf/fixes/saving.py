"""Put an edited text in a file's place, or show it as a diff."""

import codecs
import contextlib
import difflib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator

from moeconf.fixes.patch import encoding_of
from moeconf.syntax.loader import STANDARD_INPUT

_ANYONE_MAY_WRITE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class NotSaved(Exception):
    """The file is as it was. The message is a sentence that says why."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{path} was left as it is: {cause}")


def save(path: str, before: str, after: str) -> None:
    """Replace the text `before` with `after`, in one step. Raises `NotSaved`.

    Both have the file's own line ends, as in a `Patch`. Its encoding and mode stay, and so does a
    symbolic link to it. After an interrupt, it holds one of the two texts.
    """
    if path == STANDARD_INPUT or (os.path.exists(path) and not os.path.isfile(path)):
        raise NotSaved(path, "it is no regular file, so use --diff")
    real_path = os.path.realpath(path)
    try:
        data = _contents(real_path)
        mark, encoding = encoding_of(data)
        if data != mark + before.encode(encoding):
            raise NotSaved(path, "it has changed since it was read")
        # The mode is asked too, since the system lets root write anything.
        if not (os.stat(real_path).st_mode & _ANYONE_MAY_WRITE and os.access(real_path, os.W_OK)):
            raise NotSaved(path, "it is read-only")
        with _copy_beside(real_path, mark + after.encode(encoding)) as copy:
            if _contents(real_path) != data:
                raise NotSaved(path, "it has changed since it was read")
            os.replace(copy, real_path)
    except OSError as error:
        cause = f"its new text could not be written ({error.strerror or error})"
        raise NotSaved(path, cause) from None


def _contents(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


@contextlib.contextmanager
def _copy_beside(path: str, data: bytes) -> Iterator[str]:
    """A new file with the owner and mode of `path`. It is removed unless it has been moved."""
    descriptor, copy = tempfile.mkstemp(prefix=".moeconf-", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        original = os.stat(path)
        # A member of the group may keep that, but only root may keep another's owner.
        for owner in (-1, original.st_uid) if hasattr(os, "chown") else ():
            with contextlib.suppress(OSError):
                os.chown(copy, owner, original.st_gid)
        shutil.copystat(path, copy)
        os.utime(copy)
        yield copy
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(copy)


def unified_diff(path: str, before: str, after: str) -> str:
    """What `patch -p0` takes. It is empty if the texts are the same."""
    mark = "\ufeff" if _starts_with_a_mark(path) else ""
    lines = difflib.unified_diff(_lines(mark + before), _lines(mark + after), path, path)
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def _lines(text: str) -> list[str]:
    """To `patch`, only a line feed ends a line."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _starts_with_a_mark(path: str) -> bool:
    try:
        return os.path.isfile(path) and _contents(path).startswith(codecs.BOM_UTF8)
    except OSError:
        return False
