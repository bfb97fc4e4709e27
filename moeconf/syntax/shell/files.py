"""Files as the script would find them: those on this machine, and what it has done to them."""

import fnmatch
import os
import re
from typing import NamedTuple

from moeconf.syntax.shell.state import Contents
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Piece,
    Value,
    causes_of,
    joined,
    searchable,
    unknown,
)
from moeconf.syntax.shell.variables import Variables

_FILE_NAME = re.compile(r"""[^\s/'"=,:;()<>]++(?!/.)""")
_UNKNOWN_PART = re.compile(f"{HOLE}[^{HOLE}]*{HOLE}")
_REMOVERS = ("rm", "rmdir", "unlink", "mv", "find", "git")
_EDITORS = ("", "sed", "yq", "perl", "patch", "cp", "mv", "ln")


class Absent(NotKnown):
    """A file is not on this machine, and nothing shows that the script makes it."""


class _Change(NamedTuple):
    """A command that is not followed, and that may change the files that it names."""

    program: str
    """Empty for a write to a path that is partly unknown."""
    text: str
    key: str = ""


class Files:
    """A file has a key: its absolute path, in which an unknown part stands between two `HOLE`s."""

    def __init__(self, shell: Variables) -> None:
        self.shell, self.disk = shell, shell.context.disk
        self.loader = self.disk.loader
        self.mounts: tuple[tuple[str, str], ...] = ()
        """Inside a container: its folders, each with the one outside that it shows."""
        self._changes: list[_Change] = []
        self._names: dict[str, list[str]] = {}
        self._made = 0

    def key(self, path: Value) -> str:
        text = "".join(map(_identity, path))
        self.shell.spend(len(text) / 200)
        if not text.startswith(("/", HOLE)):
            text = "".join(map(_identity, self.shell.folder())) + "/" + text
        text = os.path.normpath(text)
        for inside, outside in self.mounts:
            if text == inside or text.startswith(inside + "/"):
                return outside + text[len(inside) :]
        return text

    def new_path(self, written: str) -> Value:
        """That of an empty file which no other path leads to, such as a pipe."""
        self._made += 1
        path = (Piece(f"{written} {self._made}", self.shell.location, UNMODELLED, is_filled=True),)
        self.write(self.key(path), ())
        return path

    def find(self, path: Value) -> str:
        """The key of the file that is meant, even if there is none."""
        key, text = self.key(path), searchable(path)
        if HOLE in key or os.path.isabs(text) or self.shell.state.folder:
            return key
        self.shell.spend(len(self.disk.starts) / 10)
        candidates = (os.path.normpath(os.path.join(start, text)) for start in self.disk.starts)
        written = self.shell.state.files
        return next((c for c in candidates if c in written or self.loader.is_file(c)), key)

    def read(self, path: Value, as_script: bool = False) -> Value:
        key = self.find(path)
        written = self.shell.state.files.get(key)
        if self._may_have_changed(key, written.since if written else 0):
            raise NotKnown
        if written and written.text is None:
            raise Absent
        if written and not written.is_appended:
            return written.text or ()
        added = (written.text or ()) if written else ()
        if HOLE not in key and self.loader.is_file(key):
            text = self.disk.script(key, self.shell.location) if as_script else self.disk.data(key)
            self.shell.spend(len(text) / 10)
            return text + added if added else text
        if not written:
            raise Absent(causes_of(path, self._folder_of(path)) or UNMODELLED)
        if HOLE not in key and self.loader.is_folder(os.path.dirname(key)):
            return added
        return (*unknown("$(...)", None), Piece("\n"), *added)

    def _folder_of(self, path: Value) -> Value:
        return () if searchable(path).startswith(("/", HOLE)) else self.shell.folder()

    def write(self, key: str, text: Value | None) -> None:
        """None removes the file."""
        self._note_write(key)
        self.shell.state.files[key] = Contents(text, since=len(self._changes))

    def open_to_append(self, key: str) -> None:
        self._note_write(key)
        written = self.shell.state.files.get(key)
        if written is None:
            self.shell.state.files[key] = Contents((), is_appended=True)
        elif written.text is None:
            self.write(key, ())

    def append(self, key: str, text: Value) -> None:
        files = self.shell.state.files
        if (written := files.get(key)) and written.text is not None:
            self.shell.spend(len(written.text) / 500)
            files[key] = written._replace(text=written.text + text)

    def make_folder(self, key: str) -> None:
        self.shell.state.files[key + "/"] = Contents((), since=len(self._changes))

    def _note_write(self, key: str) -> None:
        """`$OUT/job.env` may be any file of that name."""
        if HOLE in key and "/" in key:
            name = _UNKNOWN_PART.sub(HOLE, os.path.basename(key))
            self._changes.append(_Change("", name, key))

    def note_program(self, program: str, words: list[Value]) -> None:
        self._changes.append(_Change(program, searchable(joined(words))))

    def earlier_commands(self) -> tuple[str, ...]:
        self.shell.spend(len(self._changes) / 200)
        return tuple(change.text for change in self._changes)

    def _may_have_changed(self, key: str, since: int, by: tuple[str, ...] | None = None) -> bool:
        name = os.path.basename(key)
        self.shell.spend((len(self._changes) - since) / 20)
        for change in self._changes[since:]:
            if change.key == key or (by is not None and change.program not in by):
                continue
            if any(fnmatch.fnmatchcase(name, each) for each in self._names_in(change, name)):
                return True
        return False

    def _names_in(self, change: _Change, like: str | None = None) -> list[str]:
        """The file names in a command, as patterns. Those too vague to mean one are left out."""
        if change.text not in self._names:
            names = _FILE_NAME.findall(change.text.replace(HOLE, "*").replace("[", "?"))
            self._names[change.text] = [name for name in names if len(name.strip("*?")) > 1]
        names = self._names[change.text]
        self.shell.spend(len(names) / 200)
        return [name for name in names if like is None or name == like or "*" in name]

    def is_edited(self, path: Value) -> bool:
        """Whether the script writes a file, or has an editor change it."""
        key = self.find(path)
        return key in self.shell.state.files or self._may_have_changed(key, 0, _EDITORS)

    def is_new(self, pattern: str) -> bool:
        """Whether the script may have made or removed a file whose name matches."""
        names = [os.path.basename(key.rstrip("/")) for key in self.shell.state.files if "/" in key]
        names += [name for change in self._changes for name in self._names_in(change)]
        self.shell.spend(len(names) / 100)
        return any(name != pattern for name in fnmatch.filter(names, pattern))

    def kind(self, path: Value) -> str:
        """`file`, `folder` or `removed`. What is not here may well be on the cluster."""
        key, files = self.key(path), self.shell.state.files
        written = files.get(key) or files.get(key + "/")
        if self._may_have_changed(key, written.since if written else 0, _REMOVERS):
            raise NotKnown
        if written and written.text is None and not self._may_have_changed(key, written.since):
            return "removed"
        if written and written.text is None:
            raise NotKnown
        if written and not (written.is_appended and causes_of(written.text or ())):
            return "file" if key in files else "folder"
        if HOLE not in key and not written and self.loader.exists(key):
            return "folder" if self.loader.is_folder(key) else "file"
        if written or self._may_have_changed(key, 0):
            raise NotKnown
        raise Absent(causes_of(path, self._folder_of(path)) or UNMODELLED)


def _identity(piece: Piece) -> str:
    """Two unknown pieces that have the same identity hold the same text."""
    if not piece.unknown:
        return piece.text
    return HOLE + re.sub(f"[{{}}/{HOLE}]", "", piece.text) + HOLE
