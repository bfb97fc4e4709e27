"""The findings that most rules make: a setting needs another, rules one out, or needs a package.

Each comes with the actual values, the fields involved and the edits worth trying.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from moeconf.config.catalog import ARCHITECTURE, declared
from moeconf.config.declare import Only
from moeconf.config.plain import show
from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Edit
from moeconf.rules.declare import Problem, Problems
from moeconf.rules.edits import changes, rounded

Setting = str | tuple[str, str]
"""A field as it is set, or one entry of a list: `("recompute_modules", "moe_act")`."""

SET = object()
"""Required of a field that may have any value but None."""

_SWITCHES = {
    "recompute_modules": "recompute_granularity",
    "offload_modules": "fine_grained_activation_offloading",
    "cuda_graph_modules": "cuda_graph_impl",
    "cuda_graph_scope": "cuda_graph_impl",
}
"""What to turn off when a list loses its last entry."""
_DETAILS = {
    "recompute_granularity": ("recompute_method", "recompute_num_layers", "recompute_modules"),
    "fine_grained_activation_offloading": ("offload_modules",),
    "cuda_graph_impl": ("cuda_graph_modules",),
    "cpu_offloading": ("cpu_offloading_num_layers",),
    "moe_megakernel_backend": ("moe_megakernel_backend_config",),
}
"""What is left idle when a switch is turned off, and is reset with it."""


def needs(c: Subject, *causes: Setting, **required: Any) -> Iterator[Problem]:
    """Report, as one problem, the `required` fields that lack the value which `causes` call for.

    A required value may be `SET`, or a tuple of alternatives with the best first.
    """
    if unmet := failing(required, lambda name: _meets(getattr(c, name), required[name])):
        required = {name: _offered(c, name, required[name]) for name in unmet}
        wants = " and ".join(_want(name, required[name], getattr(c, name)) for name in unmet)
        edit = {name: _alternatives(required[name])[0] for name in unmet}
        edits = [] if SET in edit.values() else [edit]
        yield Problem(
            f"{_spell(c, causes)} needs {wants}",
            _fields([*causes, *unmet]),
            fixes=_edits(c, causes, edits),
        )


def clash(c: Subject, first: Setting, *others: Setting) -> Problem:
    """Report that `first` cannot be combined with `others`. Fixes drop them in that order."""
    settings = [first, *others]
    message = f"{_spell(c, [first])} cannot be combined with {_spell(c, others, ' and ')}"
    return Problem(message, _fields(settings), fixes=_edits(c, settings))


def needs_packages(c: Subject, *causes: Setting, **versions: str) -> Problems:
    """Report the packages that the target lacks at these versions; "0" stands for any."""
    if lacking := failing(versions, lambda package: c.has(package, versions[package])):
        wants = " and ".join(p if versions[p] == "0" else f"{p}>={versions[p]}" for p in lacking)
        message = f"{_spell(c, causes)} needs {wants}, which the target lacks"
        yield Problem(message, _fields(causes), fixes=_edits(c, causes))


def multiple_of(c: Subject, name: str, size: str) -> Problems:
    """Report a count that is no multiple of the parallel size `size`."""
    count, step = getattr(c, name), getattr(c, size)
    if count % step:
        message = f"{name}={count} is no multiple of {size}={step}"
        yield Problem(message, fixes=rounded(name, count, step, "nearest"))


def turned_on(c: Subject, *names: str) -> list[str]:
    """Those of the fields `names` that are true, set or above 0."""
    return failing(names, lambda name: not getattr(c, name))


def listed(c: Subject, name: str, *entries: str) -> list[Setting]:
    """Those of `entries` that the list field `name` holds."""
    return [(name, entry) for entry in entries if entry in (getattr(c, name) or ())]


def graph_field(c: Subject) -> str:
    """The field that lists the captured modules. Where cuda_graph_scope has a successor, derivation
    has unset it."""
    return "cuda_graph_modules" if c.cuda_graph_scope is None else "cuda_graph_scope"


def captured(c: Subject, *modules: str) -> list[Setting]:
    """Those of `modules` that are listed for capture in CUDA graphs."""
    return [(graph_field(c), name) for name in modules if name in c.cuda_graph_modules]


def failing(names: Iterable[str], passes: Callable[[str], bool]) -> list[str]:
    """The names that fail. One that is unknown does not hide the others."""
    failed, unknown = [], None
    for name in names:
        try:
            if not passes(name):
                failed.append(name)
        except Unknown as error:
            unknown = unknown or error
    if unknown and not failed:
        raise unknown
    return failed


def _alternatives(required: Any) -> tuple[Any, ...]:
    return required if isinstance(required, tuple) else (required,)


def _offered(c: Subject, name: str, required: Any) -> Any:
    """`required`, less the alternatives that only other releases have."""
    if isinstance(required, tuple) and (field := declared(name)).all_of(Only):
        return tuple(choice for choice in required if field.exists(choice, c.release))
    return required


def _meets(value: Any, required: Any) -> bool:
    if isinstance(required, bool):
        return bool(value) is required
    return value is not None if required is SET else value in _alternatives(required)


def _want(name: str, required: Any, value: Any) -> str:
    if required is SET:
        return f"{name} to be set"
    wanted = " or ".join(map(show, _alternatives(required)))
    if isinstance(required, bool):
        return f"{name} to be {wanted}"
    return f"{name} to be {wanted} (it is {show(value)})"


def _spell(c: Subject, settings: Iterable[Setting], link: str = " with ") -> str:
    def spell(setting: Setting) -> str:
        if isinstance(setting, tuple):
            return f"{setting[1]} in {setting[0]}"
        value = getattr(c, setting)
        speaks_for_itself = value is True or setting == "wide_residual"
        return setting if speaks_for_itself else f"{setting}={show(value)}"

    first, *others = map(spell, settings)
    return first + link + " and ".join(others) if others else first


def _fields(settings: Iterable[Setting]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(s if isinstance(s, str) else s[0] for s in settings))


def _edits(c: Subject, settings: Iterable[Setting], edits: Iterable[Edit] = ()) -> Iterator[Edit]:
    """`edits`, then the dropping of each setting. The architecture is never dropped, and is altered
    only where nothing else can give way."""
    candidates = list(edits)
    for setting in settings:
        if isinstance(setting, tuple):
            name, entry = setting
            kept = [other for other in getattr(c, name) if other != entry]
            candidates.append({name: kept} if kept else _defaults(_SWITCHES[name]))
        elif setting not in ARCHITECTURE:
            candidates.append(_defaults(setting))
    for edit in [edit for edit in candidates if ARCHITECTURE.isdisjoint(edit)] or candidates:
        idle = [
            detail
            for name, details in _DETAILS.items()
            if name in edit and edit[name] == declared(name).default
            for detail in details
            if getattr(c, detail)
        ]
        yield {**edit, **changes(c, _defaults(*idle))}


def _defaults(*names: str) -> dict[str, Any]:
    return {name: copy.copy(declared(name).default) for name in names}
