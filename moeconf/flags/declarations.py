"""The flags that Python source declares. The source is parsed, and never run."""

import ast
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from moeconf.flags.table import Flag

_KINDS = {"str": "text", "float": "float", "int": "int"}
_TAKE_VALUES = ("store", "append", "extend")
_OF_ARGPARSE = {"action", "choices", "default", "dest", "help", "nargs", "type"}
_FACTORY = "ArgumentGroupFactory"
"""From 0.16 on, Megatron makes flags of a dataclass's fields with this."""


class ConfigClass(NamedTuple):
    bases: list[str]
    fields: dict[str, dict[str, Flag]]
    """The flags that each field would become."""

    def flags(self, left_out: list[str]) -> list[tuple[str, Flag]]:
        kept = (flags for field, flags in self.fields.items() if field not in left_out)
        return [pair for flags in kept for pair in flags.items()]


class Module(NamedTuple):
    """What one file says about flags. Where only running it would tell which values a flag takes,
    its choices are an empty list."""

    flags: list[tuple[str, Flag]]
    """A flag stands here again where the file adds choices to it."""
    imports: list[str]
    """Dotted names, each of which may be a module. A relative one starts with dots."""
    exposed: dict[str, list[str]]
    """The classes whose fields become flags, each with the fields that are left out."""
    classes: dict[str, ConfigClass]


@functools.lru_cache(maxsize=128)
def parse_module(text: str) -> Module:
    """Source that this Python cannot parse declares nothing."""
    module = Module([], [], {}, {})
    try:
        with warnings.catch_warnings(action="ignore"):  # old code has invalid escapes
            nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return module
    named = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.List | ast.Tuple | ast.Dict)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    for node in nodes:
        if isinstance(node, ast.Call) and _name_of(node.func) == _FACTORY and node.args:
            left_out = _keywords(node).get("exclude")
            module.exposed[_name_of(node.args[0])] = _entries(left_out, named)
        elif isinstance(node, ast.Call):
            module.flags.extend(_declared_by(node, named))
        elif isinstance(node, ast.If):
            module.flags.extend(_choices_added_by(node))
        elif isinstance(node, ast.ClassDef):
            module.classes[node.name] = _config_class(node, named)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            module.imports.extend(_imported_by(node))
    return module


def _declared_by(call: ast.Call, named: dict[str, Any]) -> Iterator[tuple[str, Flag]]:
    """Patches wrap `add_argument` in helpers, so any call that looks like it counts."""
    names = [text for text in map(_constant, call.args) if _is_flag(text)]
    keywords = _keywords(call)
    if not names or not (_name_of(call.func) == "add_argument" or keywords.keys() & _OF_ARGPARSE):
        return
    flag = _flag(names[0], keywords, named)
    for name in _with_negations(names, keywords):
        yield name, flag


def _with_negations(names: list[str], keywords: dict[str, ast.expr]) -> list[str]:
    if _name_of(keywords.get("action")) != "BooleanOptionalAction":
        return names
    return [*names, *(f"--no-{name[2:]}" for name in names)]


def _flag(name: str, keywords: dict[str, ast.expr], named: dict[str, Any]) -> Flag:
    dest = _constant(keywords.get("dest")) or name[2:].replace("-", "_")
    action = keywords.get("action")
    if action is not None and (_constant(action) or _name_of(action)) not in _TAKE_VALUES:
        return Flag(dest)
    converter = _name_of(keywords["type"]) if "type" in keywords else "str"
    kind = _KINDS.get(converter, "text")
    nargs = _constant(keywords.get("nargs"))
    choices: list[Any] | None = None if converter in _KINDS else []
    if "choices" in keywords and _name_of(keywords["choices"]) != "None":
        choices = _entries(keywords["choices"], named)
    return Flag(dest, kind, nargs="*" if nargs == "?" else nargs, choices=choices)


def _choices_added_by(branch: ast.If) -> Iterator[tuple[str, Flag]]:
    """A patch finds one of the parser's actions by its name, and changes its `choices`."""
    if not any(_name_of(node) in ("option_strings", "dest") for node in ast.walk(branch.test)):
        return
    inside = [node for statement in branch.body for node in ast.walk(statement)]
    if any(_name_of(node) == "choices" for node in inside):
        for text in _texts(ast.walk(branch.test)):
            dest = text.lstrip("-").replace("-", "_")
            name = text if _is_flag(text) else _as_flag(dest)
            yield name, Flag(dest, "text", nargs="+", choices=_texts(inside))


def _config_class(node: ast.ClassDef, named: dict[str, Any]) -> ConfigClass:
    fields = {
        statement.target.id: _flags_of_field(statement.target.id, statement, named)
        for statement in node.body
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
    }
    return ConfigClass([_name_of(base) for base in node.bases], fields)


def _flags_of_field(field: str, statement: ast.AnnAssign, named: dict[str, Any]) -> dict[str, Flag]:
    default, settings = statement.value, {}
    if isinstance(default, ast.Call) and _name_of(default.func) == "field":
        keywords = _keywords(default)
        if _constant(keywords.get("init")) is False:
            return {}
        default = keywords.get("default")
        metadata = keywords.get("metadata")
        settings = _items(_items(named.get(_name_of(metadata), metadata)).get("argparse_meta"))
    flag = _flag_of_type(field, statement.annotation)
    names = [_as_flag(field)]
    if flag.kind is None and _constant(default) is not False:
        names = [_as_flag(f"no_{field}"), _as_flag(f"disable_{field}")]
    if settings.keys() & {"action", "type"}:
        stated = _flag(names[0], settings, {})
        flag = stated._replace(choices=flag.choices or stated.choices)
    if "nargs" in settings:
        flag = flag._replace(nargs=_constant(settings["nargs"]))
    if "choices" in settings:
        flag = flag._replace(choices=_entries(settings["choices"], {}))
    names = _entries(settings.get("arg_names"), {}) or names
    return dict.fromkeys(_with_negations(names, settings), flag)


def _flag_of_type(field: str, annotation: ast.expr) -> Flag:
    nodes = list(ast.walk(annotation))
    names = {_name_of(node) for node in nodes}
    if "bool" in names:
        return Flag(field)
    nargs = "+" if names & {"list", "List"} else None
    if "Literal" in names:
        choices = [value for value in map(_constant, nodes) if value is not None]
        kind = "int" if all(type(choice) is int for choice in choices) else "text"
        return Flag(field, kind, nargs=nargs, choices=choices)
    kinds = [kind for name, kind in _KINDS.items() if name in names]
    if len(kinds) == 1 and not names & {"tuple", "Tuple", "dict", "Dict"}:
        return Flag(field, kinds[0], nargs=nargs)
    return Flag(field, "text", nargs=nargs, choices=[])


def _imported_by(node: ast.Import | ast.ImportFrom) -> list[str]:
    names = [alias.name for alias in node.names]
    if isinstance(node, ast.Import):
        return names
    if node.module is None:
        return ["." * node.level + name for name in names]
    package = "." * node.level + node.module
    return [package, *(f"{package}.{name}" for name in names)]


def _as_flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _is_flag(text: Any) -> bool:
    return isinstance(text, str) and text.startswith("--") and " " not in text


def _name_of(node: ast.AST | None) -> str:
    """The last part of a dotted name."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Constant) and node.value is None:
        return "None"
    return node.id if isinstance(node, ast.Name) else ""


def _constant(node: ast.AST | None) -> Any:
    return node.value if isinstance(node, ast.Constant) else None


def _texts(nodes: Iterable[ast.AST]) -> list[str]:
    return [value for value in map(_constant, nodes) if isinstance(value, str)]


def _entries(node: ast.AST | None, named: dict[str, Any]) -> list[Any]:
    """The constants of a list, which may stand under a name."""
    node = named.get(node.id) if isinstance(node, ast.Name) else node
    if not isinstance(node, ast.List | ast.Tuple | ast.Set):
        return []
    return [value for value in map(_constant, node.elts) if isinstance(value, str | int | float)]


def _keywords(call: ast.Call) -> dict[str, ast.expr]:
    return {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def _items(node: ast.AST | None) -> dict[str, ast.expr]:
    if not isinstance(node, ast.Dict):
        return {}
    return {_constant(key): value for key, value in zip(node.keys, node.values, strict=True)}
