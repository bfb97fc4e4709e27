"""What may stand after the `=` of an override, as hydra-core 1.3 reads it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from moeconf.config.plain import show
from moeconf.syntax.hydra.tree import Unsettled
from moeconf.syntax.limits import check_depth

_ESCAPABLE = r"[][(){}:=, \t\\]"
_TOKEN = re.compile(
    rf"""
      [ \t]*+ (?P<separator>[(,:=]) [ \t]*+
    | (?P<opening>[\[{{]) [ \t]*+
    | [ \t]*+ (?P<closing>[\]}})])
    | (?P<quoted> '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+" )
    | (?P<interpolation> \$\{{[^}}]++\}} )
    | \\ (?P<escaped>{_ESCAPABLE})
    | (?P<blank>[ \t]++)
    | (?P<plain> (?:[\w/+.%*@?|-] | \$(?!\{{))++ | [$\\] )
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_DIGITS = r"[0-9](?:_?[0-9])*+"
_WHOLE = rf"(?:0|(?!0){_DIGITS})"
_INTEGER = re.compile(rf"[+-]?{_WHOLE}")
_FLOAT = re.compile(
    rf"[+-]?(?:(?:{_WHOLE}?\.{_DIGITS}|{_WHOLE}\.?)(?:e[+-]?{_DIGITS})?|inf|nan)", re.IGNORECASE
)
_LONGEST_NUMBER = 100
_WORDS = {"null": None, "true": True, "false": False}
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_PLAIN_TEXT = re.compile(r"[\w/.+-]+", re.ASCII)

_KEY_PARTS = ("plain", "blank", "escaped")
_VALUE_PARTS = (*_KEY_PARTS, "interpolation", ":")
_SWEEPS = ("choice", "range", "interval", "glob", "tag")
# What these return is not worked out here. The last two come with Hydra 1.4.
_OTHER_FUNCTIONS = ("sort", "shuffle", "json_str", "extend_list")


class BadValue(Exception):
    """Hydra refuses the text. The message says why."""


class Sweep(Exception):
    """The text stands for several values, which Hydra takes only with --multirun."""


class _Token(NamedTuple):
    kind: str
    """A group of `_TOKEN`, or for punctuation the character itself."""
    text: str


_END = _Token("end", "")


def parse_value(text: str) -> Any:
    """Raises `BadValue`, `Sweep`, or `Unsettled` for a call that only Hydra can evaluate."""
    parser = _Parser(text.lstrip(" \t"))
    if parser.peek() is _END:
        return ""
    values = [parser.element(0)]
    while parser.skip(","):
        values.append(parser.element(0))
    parser.expect("end")
    if len(values) > 1 or parser.sweeps:
        raise Sweep
    if parser.is_unsettled:
        raise Unsettled
    return values[0]


def write_value(value: Any) -> str:
    """The text after `=` from which the program gets this value. A shell may need it quoted."""
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(write_value, value)) + "]"
    if isinstance(value, dict):
        items = (f"{_written_key(key)}:{write_value(item)}" for key, item in value.items())
        return "{" + ",".join(items) + "}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int | float):
        return repr(value)
    text = str(value)
    if _PLAIN_TEXT.fullmatch(text) and isinstance(_typed(text), str):
        return text
    return quoted(re.sub(r"(?<!\\)(\\*+)\$\{", r"\1\1\\${", text))  # or OmegaConf would resolve it


def quoted(text: str) -> str:
    """Backslashes are doubled only before a quote, which includes the closing one."""
    escaped = re.sub(r'(?<!\\)(\\*+)("|\Z)', r"\1\1\2", text).replace('"', '\\"')
    return f'"{escaped}"'


def _written_key(key: Any) -> str:
    if not isinstance(key, str):
        return write_value(key)
    if not re.fullmatch(rf"(?:[\w/+.$%*@?|-]|{_ESCAPABLE})+", key, re.ASCII) or _typed(key) != key:
        raise ValueError(f"Hydra has no way to write the key {show(key)}")
    return re.sub(_ESCAPABLE, r"\\\g<0>", key)


def _tokens(text: str) -> list[_Token]:
    tokens, position = [], 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None or match.lastgroup is None:
            if text[position] in "'\"":
                raise BadValue("a quote is not closed")
            raise BadValue(f"{show(text[position])} may stand only in quotes")
        kind, core = match.lastgroup, match[match.lastgroup]
        if kind in ("separator", "opening", "closing"):
            tokens.append(_Token(core, match[0]))
        else:
            tokens.append(_Token(kind, core))
        position = match.end()
    return tokens


class _Parser:
    def __init__(self, text: str) -> None:
        self._waiting = _tokens(text)[::-1]
        self.sweeps = False
        self.is_unsettled = False

    def peek(self, ahead: int = 0) -> _Token:
        return self._waiting[-1 - ahead] if ahead < len(self._waiting) else _END

    def skip(self, kind: str) -> bool:
        if self.peek().kind != kind:
            return False
        del self._waiting[-1:]
        return True

    def expect(self, kind: str) -> None:
        if not self.skip(kind):
            raise self._unexpected()

    def _unexpected(self) -> BadValue:
        token = self.peek()
        if token is _END:
            return BadValue("it ends too soon")
        return BadValue(f"{show(token.text.strip() or ' ')} may stand there only in quotes")

    def element(self, depth: int) -> Any:
        check_depth(depth, None)
        token = self.peek()
        if self.skip("quoted"):
            return _unquoted(token.text)
        if self.skip("["):
            return self._until("]", lambda: self.element(depth + 1))
        if self.skip("{"):
            return dict(self._until("}", lambda: self._pair(depth + 1)))
        if self._skip_name_and("("):
            return self._call(token.text, self._until(")", lambda: self._argument(depth + 1)))
        return self._primitive(_VALUE_PARTS)

    def _skip_name_and(self, mark: str) -> bool:
        name = self.peek()
        if name.kind != "plain" or self.peek(1).kind != mark or not _NAME.fullmatch(name.text):
            return False
        del self._waiting[-2:]
        return True

    def _until(self, closing: str, read_item: Callable[[], Any]) -> list[Any]:
        items: list[Any] = []
        while not self.skip(closing):
            if items:
                self.expect(",")
            items.append(read_item())
        return items

    def _pair(self, depth: int) -> tuple[Any, Any]:
        if self.peek().kind == "quoted":
            raise BadValue("a key in braces takes no quotes")
        key = self._primitive(_KEY_PARTS)
        if key is None:
            raise BadValue("null is no key")
        self.expect(":")
        return key, self.element(depth)

    def _argument(self, depth: int) -> Any:
        self._skip_name_and("=")
        return self.element(depth)

    def _primitive(self, kinds: tuple[str, ...]) -> Any:
        parts = []
        while self.peek().kind in kinds:
            parts.append(self._waiting.pop())
        if parts and parts[-1].kind == "blank":
            parts.pop()
        if not parts:
            raise self._unexpected()
        return _typed("".join(part.text for part in parts))

    def _call(self, name: str, arguments: list[Any]) -> Any:
        if name not in (*_CASTS, *_SWEEPS, *_OTHER_FUNCTIONS):
            raise BadValue(f"{show(name + '(...)')} is no function of Hydra's")
        if not arguments:
            raise BadValue(f"{name}() needs an argument")
        if name in _SWEEPS or (name in _CASTS and len(arguments) > 1):
            self.sweeps = True
        elif name in _OTHER_FUNCTIONS:
            self.is_unsettled = True
        elif not (self.sweeps or self.is_unsettled):
            return _cast(name, arguments[0])
        return None


def _typed(text: str) -> Any:
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _unquoted(token: str) -> str:
    """A run of backslashes is halved only where the token's own kind of quote follows it."""
    runs = rf"(?<!\\)\\++(?={token[0]})"
    return re.sub(runs, lambda run: "\\" * (len(run[0]) // 2), token)[1:-1]


def _as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _as_truth(value: Any) -> bool:
    if isinstance(value, str):
        return {"true": True, "false": False}[value.lower()]
    return bool(value)


_CASTS: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "float": float,
    "str": _as_text,
    "bool": _as_truth,
}


def _cast(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_cast(name, item) for item in value]
    if isinstance(value, dict):
        return {key: _cast(name, item) for key, item in value.items()}
    try:
        if value is not None or name == "bool":
            return _CASTS[name](value)
    except (ValueError, OverflowError, KeyError):
        pass
    raise BadValue(f"{name}() does not take {show(value)}")
