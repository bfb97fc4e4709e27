"""What commands read and print, and where redirections lead that."""

import contextlib
import re
from collections.abc import Iterator

from moeconf.syntax.commands import Causes
from moeconf.syntax.shell.files import Files
from moeconf.syntax.shell.values import (
    UNMODELLED,
    NotKnown,
    Value,
    causes_of,
    searchable,
    unknown,
)

INPUT, OUTPUT, ERRORS = 0, 1, 2
_OPERATOR = re.compile(r"(\{\w+\}|\d*)(\D.*)")
_DEVICES = {"/dev/stdin": INPUT, "/dev/stdout": OUTPUT, "/dev/stderr": ERRORS}
_DESCRIPTOR = re.compile(r"(?:/dev/fd/)?(\d{1,4})-?")


class Streams:
    """Each open descriptor leads to the key of a file. Reading takes text off that file."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.keys: dict[int, str | None] = {}
        """None, or no entry, stands for the terminal or for what is not followed."""
        self._pipes: list[str] = []

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The redirections that are made inside end with it."""
        keys, first = dict(self.keys), len(self._pipes)
        try:
            yield
        finally:
            self.keys = keys
            for pipe in self._pipes[first:]:
                self.files.shell.state.files.pop(pipe, None)
            del self._pipes[first:]

    def pipe(self, text: Value = ()) -> str:
        """A new file that lasts as long as the scope."""
        key = self.files.key(self.files.new_path("pipe"))
        self.files.append(key, text)
        self._pipes.append(key)
        return key

    def is_heard(self) -> bool:
        return self.keys.get(OUTPUT) is not None

    def write(self, text: Value) -> None:
        if key := self.keys.get(OUTPUT):
            self.files.append(key, text)

    def write_unknown(self, causes: Causes = UNMODELLED) -> None:
        for key in {self.keys.get(OUTPUT), self.keys.get(ERRORS)}:
            if key:
                self.files.append(key, unknown("$(...)", self.files.shell.location, causes))

    def unread(self, descriptor: int = INPUT) -> Value:
        return self.text_in(self.keys.get(descriptor))

    def text_in(self, key: str | None) -> Value:
        contents = self.files.shell.state.files.get(key or "")
        if contents is None or contents.text is None:
            return unknown("$(cat)", self.files.shell.location)
        return contents.text

    def leave(self, rest: Value, descriptor: int = INPUT) -> None:
        """What the next command will find to read."""
        if key := self.keys.get(descriptor):
            self.files.write(key, rest)

    def read_all(self) -> Value:
        text = self.unread()
        self.leave(())
        return text

    def lose_input(self) -> None:
        """A program may have read any part of it."""
        if text := self.unread():
            self.leave(unknown("$(cat)", None, causes_of(text) or UNMODELLED))

    def redirect(self, operator: str, target: Value) -> None:
        """`target` is the text of a here-document, or else the word after the operator."""
        match = _OPERATOR.fullmatch(operator)
        assert match
        number, sign = match.groups()
        if number.startswith("{"):  # the shell picks a descriptor, so what goes there is unknown
            self.files.shell.set(number[1:-1], unknown(number, self.files.shell.location))
            if ">" in sign:
                self.files.write(self.files.key(target), unknown("$(...)", None))
            return
        descriptor = int(number[:4] or (INPUT if sign.startswith("<") else OUTPUT))
        self.keys[descriptor] = self._opened(sign, target)
        is_copy = sign == ">&" and re.fullmatch(r"[\d-]*|\0", searchable(target))
        if sign.startswith("&") or (sign == ">&" and not is_copy):
            self.keys[ERRORS] = self.keys[descriptor]

    def _opened(self, sign: str, target: Value) -> str | None:
        text = searchable(target)
        if sign.startswith("<<"):
            return self.pipe(target)
        if text in _DEVICES:
            return self.keys.get(_DEVICES[text])
        if (sign.endswith("&") or text.startswith("/")) and (copy := _DESCRIPTOR.fullmatch(text)):
            return self.keys.get(int(copy[1]))
        if sign == "<":
            return self.pipe(() if text == "/dev/null" else self._contents(target))
        if text.startswith("/dev/") and not text.startswith("/dev/shm/"):
            return None
        if sign.endswith("&") and text == "-":
            return None
        key = self.files.key(target)
        if sign.endswith(">>"):
            self.files.open_to_append(key)
        elif sign in ("<>", "<&") or self.files.shell.state.options.get("noclobber"):
            self.files.write(key, unknown("$(...)", None))
        else:
            self.files.write(key, ())
        return key

    def _contents(self, path: Value) -> Value:
        try:
            return self.files.read(path)
        except NotKnown as error:
            return unknown("$(cat)", self.files.shell.location, error.causes)
