"""A pickle as inert data. A call in it is written down, and nothing is imported or run.

The standard unpickler is not used, since stand-in classes do not make it safe: five bytes can have
it clear 64 GiB for its memo, and a tuple of shared tuples as a key hangs or crashes its hash. So
nothing is hashed here: a dict is a list of its keys and values in turn, and a set is a list.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any

MAX_OBJECTS = 5_000_000
"""Those that are held at one time. A summary stands for all that went into it."""
_LONGEST_NAME = 300
_LONGEST_KEY = 1000
_STEPS_BETWEEN_CHECKS = 2**14
_MEMOIZE, _BINGET, _BININT1, _STOP = b"\x94hK."


class BadPickle(Exception):
    """Its text continues a sentence about the file."""


class TooLarge(BadPickle):
    pass


class Symbol:
    """A class, a function or a constant that the pickle names."""

    __slots__ = ("module", "name")

    def __init__(self, module: str, name: str) -> None:
        if len(module) + len(name) > _LONGEST_NAME:
            raise ValueError
        self.module, self.name = module, name

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


def is_name(key: Any) -> bool:
    """A longer text is no key, and could be shared so that it is compared for hours."""
    return type(key) is str and len(key) <= _LONGEST_KEY


class Pairs(list[Any]):
    """The keys and values of a dict, in turn."""

    __slots__ = ()

    def by_text(self) -> dict[str, Any]:
        """The entries whose keys are names."""
        pairs = zip(self[::2], self[1::2], strict=False)
        return {key: value for key, value in pairs if is_name(key)}


class Call:
    """An object, as the recipe that would make it."""

    __slots__ = ("arguments", "callee", "counts_before", "items", "state")

    def __init__(self, callee: Any, arguments: tuple[Any, ...]) -> None:
        self.callee, self.arguments = callee, arguments
        self.state: Any = None
        self.items: list[Any] | None = None
        """What is appended to it. `Pairs` if it is filled like a dict."""
        self.counts_before = 0, 0
        """The length of the memo, and the number of objects, when it was made."""

    @property
    def name(self) -> str:
        """That of its class or function, without the module. Empty if that is itself computed."""
        return self.callee.name if type(self.callee) is Symbol else ""

    def attributes(self) -> dict[str, Any]:
        return self.state.by_text() if type(self.state) is Pairs else {}


PERSISTENT = Symbol("", "persistent")
"""The callee of a reference to something outside the pickle, such as a tensor's data."""
Summarise = Callable[[Call], Any]


class Decoder:
    """Reads protocols 2 to 5."""

    def __init__(
        self, data: bytes, on_symbol: Callable[[Symbol], None], summaries: Mapping[str, Summarise]
    ) -> None:
        """An object of a class in `summaries` is replaced by its summary as soon as it is whole,
        which keeps a large file from filling the memory. `on_symbol` may raise to stop."""
        self.called: set[Symbol | None] = set()
        """What the pickle would call. None stands for the result of another call."""
        self._data, self._on_symbol, self._summaries = data, on_symbol, summaries
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []
        self._objects = 0

    def decode(self) -> Any:
        """Raises `BadPickle`."""
        data, stack, memo, at = self._data, self._stack, self._memo, 0
        try:
            while self._objects + len(stack) <= MAX_OBJECTS:
                for _ in range(_STEPS_BETWEEN_CHECKS):
                    code = data[at]
                    # These three are two thirds of a large file, and are spared a call.
                    if code == _MEMOIZE:
                        memo.append(stack[-1])
                        at += 1
                    elif code == _BINGET:
                        stack.append(memo[data[at + 1]])
                        at += 2
                    elif code == _BININT1:
                        stack.append(data[at + 1])
                        at += 2
                    elif code == _STOP:
                        return stack.pop()
                    else:
                        self._objects += 1
                        at = _STEPS[code](self, at + 1)
        except (EOFError, LookupError, TypeError, ValueError, struct.error) as error:
            if isinstance(error, EOFError | struct.error) or at >= len(data) - 1:
                raise BadPickle(f"is cut short after {len(data):,} bytes") from None
            raise BadPickle(f"is damaged at byte {at:,} of its pickle") from None
        raise TooLarge(f"holds more than the limit of {MAX_OBJECTS:,} objects")

    def _line(self, at: int) -> tuple[str, int]:
        end = self._data.find(b"\n", at)
        if end < 0:
            raise EOFError
        return self._data[at:end].decode(), end + 1

    def _since_mark(self) -> list[Any]:
        start = self._marks.pop()
        values = self._stack[start:]
        del self._stack[start:]
        return values

    def _mark(self, at: int) -> int:
        self._marks.append(len(self._stack))
        return at

    def _pop(self, at: int) -> int:
        self._stack.pop()
        return at

    def _pop_mark(self, at: int) -> int:
        self._since_mark()
        return at

    def _symbol(self, module: Any, name: Any) -> None:
        if type(module) is not str or type(name) is not str:
            raise TypeError
        self._stack.append(Symbol(module, name))
        self._on_symbol(self._stack[-1])

    def _global(self, at: int) -> int:
        module, at = self._line(at)
        name, at = self._line(at)
        self._symbol(module, name)
        return at

    def _stack_global(self, at: int) -> int:
        name = self._stack.pop()
        self._symbol(self._stack.pop(), name)
        return at

    def _instance(self, at: int) -> int:
        """Only the oldest protocols have this, but what it names should be heard."""
        self._global(at)
        raise ValueError

    def _new(self, at: int) -> int:
        stack = self._stack
        arguments = stack.pop()
        if type(arguments) is not tuple:
            raise TypeError
        call = stack[-1] = Call(stack[-1], arguments)
        call.counts_before = len(self._memo), self._objects
        return at

    def _new_with_keywords(self, at: int) -> int:
        self._stack.pop()
        return self._new(at)

    def _reduce(self, at: int) -> int:
        self._new(at)
        call = self._stack[-1]
        if call.name == "getattr" and len(call.arguments) == 2:
            # This is how a nested class, or an enum's member by its name, is written.
            owner, attribute = call.arguments
            if type(owner) is Symbol and type(attribute) is str:
                self._stack.pop()
                self._symbol(owner.module, f"{owner.name}.{attribute}")
                return at
        self.called.add(call.callee if call.name else None)
        return at

    def _persistent(self, at: int) -> int:
        self._stack[-1] = Call(PERSISTENT, (self._stack[-1],))
        return at

    def _build(self, at: int) -> int:
        state = self._stack.pop()
        call = self._stack[-1]
        if type(call) is not Call:
            raise TypeError
        call.state = state
        if summarise := self._summaries.get(call.name):
            self._stack[-1] = summary = summarise(call)
            self._forget_parts(call, summary)
        return at

    def _forget_parts(self, call: Call, summary: Any) -> None:
        """Later objects share the texts and the names among them, so those stay."""
        memo, (start, objects_before) = self._memo, call.counts_before
        if len(memo) - start > 100 or not call.counts_before[1]:
            return  # or else a file could have the same long stretch gone through many times
        call.counts_before = 0, 0
        self._objects = min(objects_before, self._objects)
        for index in range(start, len(memo)):
            part = memo[index]
            if type(part) in _PARTS:
                memo[index] = summary if part is call else None
            elif type(part) is str:
                self._objects += 1

    def _add(self, values: list[Any], kind: type[list[Any]]) -> None:
        target = self._stack[-1]
        if type(target) is Call:
            if target.items is None:
                target.items = kind()
            target = target.items
        if type(target) is not kind or (kind is Pairs and len(values) % 2):
            raise TypeError
        target += values

    def _append(self, at: int) -> int:
        self._add([self._stack.pop()], list)
        return at

    def _append_many(self, at: int) -> int:
        self._add(self._since_mark(), list)
        return at

    def _set_item(self, at: int) -> int:
        value = self._stack.pop()
        self._add([self._stack.pop(), value], Pairs)
        return at

    def _set_items(self, at: int) -> int:
        self._add(self._since_mark(), Pairs)
        return at

    def _marked_tuple(self, at: int) -> int:
        self._stack.append(tuple(self._since_mark()))
        return at


_PARTS = (tuple, Pairs, Call)
_Step = Callable[[Decoder, int], int]
"""Takes the position after its opcode, and returns that of the next one."""


def _skips(size: int) -> _Step:
    return lambda decoder, at: at + size


def _makes(make: Callable[[], Any]) -> _Step:
    def step(decoder: Decoder, at: int) -> int:
        decoder._stack.append(make())
        return at

    return step


def _tuple_of(length: int) -> _Step:
    def step(decoder: Decoder, at: int) -> int:
        decoder._stack[-length:] = [tuple(decoder._stack[-length:])]
        return at

    return step


def _number(layout: str) -> _Step:
    unpack, size = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def step(decoder: Decoder, at: int) -> int:
        decoder._stack += unpack(decoder._data, at)
        return at + size

    return step


def _counted(layout: str, convert: Callable[[bytes], Any]) -> _Step:
    """Bytes that follow their length."""
    unpack, size = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def step(decoder: Decoder, at: int) -> int:
        end: int = at + size + unpack(decoder._data, at)[0]
        if end > len(decoder._data):
            raise EOFError
        decoder._stack.append(convert(decoder._data[at + size : end]))
        return end

    return step


def _recalls(layout: str) -> _Step:
    unpack, size = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def step(decoder: Decoder, at: int) -> int:
        decoder._stack.append(decoder._memo[unpack(decoder._data, at)[0]])
        return at + size

    return step


def _remembers(layout: str) -> _Step:
    """Picklers number their memo in order, so any other index is damage."""
    unpack, size = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def step(decoder: Decoder, at: int) -> int:
        if unpack(decoder._data, at)[0] != len(decoder._memo):
            raise ValueError
        decoder._memo.append(decoder._stack[-1])
        return at + size

    return step


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


_STEPS: dict[int, _Step] = {
    ord(code): step
    for code, step in {
        "\x80": _skips(1),  # PROTO
        "\x95": _skips(8),  # FRAME
        "(": Decoder._mark,
        "0": Decoder._pop,
        "1": Decoder._pop_mark,
        "q": _remembers("B"),
        "r": _remembers("<I"),
        "j": _recalls("<I"),
        "N": _makes(type(None)),
        "\x88": _makes(lambda: True),
        "\x89": _makes(bool),
        "M": _number("<H"),
        "J": _number("<i"),
        "G": _number(">d"),
        "\x8a": _counted("B", _integer),
        "\x8b": _counted("<I", _integer),
        "\x8c": _counted("B", _text),
        "X": _counted("<I", _text),
        "\x8d": _counted("<Q", _text),
        "C": _counted("B", bytes),
        "B": _counted("<I", bytes),
        "\x8e": _counted("<Q", bytes),
        "\x96": _counted("<Q", bytes),
        ")": _makes(tuple),
        "\x85": _tuple_of(1),
        "\x86": _tuple_of(2),
        "\x87": _tuple_of(3),
        "t": Decoder._marked_tuple,
        "]": _makes(list),
        "a": Decoder._append,
        "e": Decoder._append_many,
        "\x8f": _makes(list),  # EMPTY_SET
        "\x90": Decoder._append_many,  # ADDITEMS
        "\x91": Decoder._marked_tuple,  # FROZENSET
        "}": _makes(Pairs),
        "s": Decoder._set_item,
        "u": Decoder._set_items,
        "c": Decoder._global,
        "\x93": Decoder._stack_global,
        "i": Decoder._instance,
        "R": Decoder._reduce,
        "\x81": Decoder._new,
        "\x92": Decoder._new_with_keywords,
        "b": Decoder._build,
        "Q": Decoder._persistent,
    }.items()
}
