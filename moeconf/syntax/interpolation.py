"""OmegaConf's `${...}`, resolved within the limits.

OmegaConf parses the expressions. Looking values up is done here, because its own lookup has no
bounds, reads only this process's variables, and would call whatever resolvers the host program has
registered, such as `eval`.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from moeconf.config.plain import show
from moeconf.diagnostics import Location
from moeconf.rules.files import BAD_INTERPOLATION, PAST_A_LIMIT
from moeconf.syntax.document import Path
from moeconf.syntax.limits import MAX_DEPTH, Budget, Refusal, check_depth

MAX_EXPRESSION_TEXT = 10_000
"""The most characters of interpolations in one file. OmegaConf's parser is slow."""

_ABSENT = object()
_WORDS = {"true": True, "false": False, "null": None}
_LARGEST_OPERAND = 2**63
# The usual forms, which are resolved without the time that it takes to import OmegaConf.
_REFERENCE = r"\$\{([\w.]+)\}"
_PLAIN_TEXT = r"(?:[\w/.-]|\$\{\w+(?:\.\w+)*\})+"
_PLAIN_SELECT = r"""(?ax) \$\{oc\.select: (?P<key> [a-z]\w*\.[\w.]+ ) (?: ,\ ? (?:
    (?P<literal> null | [Tt]rue | [Ff]alse | 0 | [1-9][0-9]{0,17} | \[\] | \{\} )
    | (?P<nested> \$\{ [\w.:,]{1,200} \} ) ))? \}"""


@functools.lru_cache(maxsize=256)
def _parse(text: str, rule: str, mode: str) -> Any:
    """The search for fixes resolves the same text many times."""
    from omegaconf.grammar_parser import parse

    return parse(text, parser_rule=rule, lexer_mode=mode)


class Resolver:
    def __init__(
        self,
        root: Mapping[Any, Any],
        variable: Callable[[str], str | None],
        locate: Callable[..., Location | None],
        functions: Mapping[str, Callable[[Any, Any], Any]] = {},
    ) -> None:
        self.root, self.variable, self.locate = root, variable, locate
        self.functions = functions
        """The arithmetic on two numbers that a trainer registers."""
        self.referenced: set[Any] = set()
        """The top-level keys that interpolations have read."""
        self._budget = Budget()
        self._parsed_text = 0
        self._pending: list[Path] = []
        self._resolved: dict[Path, Any] = {}

    def resolve(self, value: Any, path: Path) -> Any:
        """`value`, which stands at `path`, with every interpolation in it replaced."""
        if type(value) in (dict, list):
            check_depth(len(path), self.locate(*path))
            self._budget.spend(1, 0, self.locate(*path))
        if type(value) is dict:
            return {key: self.resolve(item, (*path, key)) for key, item in value.items()}
        if type(value) is list:
            return [self.resolve(item, (*path, index)) for index, item in enumerate(value)]
        if not (isinstance(value, str) and "${" in value):
            return value
        if path not in self._resolved:
            self._resolved[path] = self._follow(value, path)
        return self._resolved[path]

    def _follow(self, text: str, path: Path) -> Any:
        if path in self._pending:
            cycle = self._pending[self._pending.index(path) :]
            first = cycle.index(min(cycle, key=str))  # the same words from wherever it is entered
            names = [".".join(map(str, step)) for step in cycle[first:] + cycle[: first + 1]]
            message = f"the interpolations form a cycle: {' -> '.join(names)}"
            hint = "Give one of these keys a value of its own."
            raise Refusal(BAD_INTERPOLATION, message, self.locate(*cycle[first]), hint)
        self._pending.append(path)
        try:
            check_depth(len(self._pending), self.locate(*path))
            return self._evaluate(text, "configValue", "DEFAULT_MODE")
        except RecursionError:
            raise self._refusal(f"interpolations nest past {MAX_DEPTH} levels") from None
        finally:
            self._pending.pop()

    def _refusal(self, message: str, hint: str | None = None) -> Refusal:
        return Refusal(BAD_INTERPOLATION, message, self.locate(*self._pending[-1]), hint)

    def unset(self, variable: str) -> Exception:
        hint = f"Give it with --var {variable}=VALUE, or export it."
        return self._refusal(f"the variable {variable} is not set", hint)

    def _evaluate(self, text: str, rule: str, mode: str) -> Any:
        if simple := re.fullmatch(_REFERENCE, text):
            return self._reference(simple[1])
        if plain := re.fullmatch(_PLAIN_SELECT, text):
            return self._call("oc.select", (plain["key"], self._plain_default(plain)), ())
        self._parsed_text += len(text)
        if self._parsed_text > MAX_EXPRESSION_TEXT:
            message = f"the interpolations pass the limit of {MAX_EXPRESSION_TEXT:,} characters"
            raise Refusal(PAST_A_LIMIT, message, self.locate(*self._pending[-1]))
        if rule == "configValue" and re.fullmatch(_PLAIN_TEXT, text):
            return re.sub(_REFERENCE, lambda found: str(self._reference(found[1])), text)
        brackets = (1 if mark in "{[" else -1 for mark in re.findall(r"[{}\[\]]", text))
        check_depth(max(itertools.accumulate(brackets), default=0), self.locate(*self._pending[-1]))
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_visitor import GrammarVisitor

        # The key is text in OmegaConf 2.3, and an object that holds the text in 2.4.
        visitor = GrammarVisitor(
            lambda key, _: self._reference(str(getattr(key, "raw", key))), self._call, memo=None
        )
        try:
            return visitor.visit(_parse(text, rule, mode))
        except OmegaConfBaseException:
            hint = "Write ${key}, ${oc.env:NAME} or ${oc.env:NAME,default}."
            raise self._refusal(f"{show(text)} is no valid interpolation", hint) from None

    def _plain_default(self, select: re.Match[str]) -> Any:
        if nested := select["nested"]:
            return self._evaluate(nested, "configValue", "DEFAULT_MODE")
        return json.loads((select["literal"] or "null").lower())

    def _reference(self, key: str) -> Any:
        value = self._select(key)
        if value is _ABSENT and (text := self.variable(key)) is not None:
            value = self._variable_value(text)
        if value is _ABSENT:
            raise self._refusal(f"{show(key)} is neither a key nor a variable that is set")
        return value

    def _select(self, key: str) -> Any:
        dots = len(key) - len(key.lstrip("."))
        steps = [*(self._pending[-1][:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", key)]
        value: Any = self.root
        path: Path = ()
        for step in steps:
            if isinstance(value, str):
                value = self.resolve(value, path)
            if isinstance(value, list) and re.fullmatch("[0-9]{1,9}", str(step)):
                step, value = int(step), dict(enumerate(value))
            if not isinstance(value, Mapping) or step not in value:
                return _ABSENT
            value, path = value[step], (*path, step)
        self.referenced.update(path[:1])
        value = self.resolve(value, path)
        self._charge(value, len(self._pending[-1]))
        return value

    def _charge(self, value: Any, depth: int) -> None:
        location = self.locate(*self._pending[-1])
        waiting = [(value, depth)]
        while waiting:
            value, depth = waiting.pop()
            self._budget.spend(1, len(value) if isinstance(value, str) else 0, location)
            if isinstance(value, dict | list):
                check_depth(depth, location)
                items = [*value, *value.values()] if isinstance(value, dict) else value
                waiting += [(item, depth + 1) for item in items]

    def _variable_value(self, text: str) -> Any:
        self._charge(text, 0)
        return _WORDS.get(text.lower(), text)

    def _call(self, name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
        match name, args:
            case "oc.env", (str(variable), *default) if len(default) <= 1:
                if (text := self.variable(variable)) is not None:
                    return self._variable_value(text)
                if default:
                    return default[0]
                raise self.unset(variable)
            case "oc.select", (str(key), *default) if len(default) <= 1:
                value = self._select(key)
                return next(iter(default), None) if value is _ABSENT else value
            case "oc.decode", (str(text),):
                return self._evaluate(text, "singleElement", "VALUE_MODE")
            case "oc.decode", (typed,):
                return typed
            case _, (int() | float(), int() | float()) if name in self.functions:
                if max(map(abs, args)) < _LARGEST_OPERAND:
                    with contextlib.suppress(ZeroDivisionError):
                        return self.functions[name](*args)
        message = f"{show(name + ':' + ','.join(args_str))} is no call that moeconf resolves"
        names = ", ".join([*self.functions, "oc.env", "oc.select"])
        hint = f"Write the value out: only {names} and oc.decode are resolved."
        raise self._refusal(message, hint)
