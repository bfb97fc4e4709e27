"""The behaviour that all config classes share."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from moeconf.config.catalog import catalog_of
from moeconf.config.plain import plain
from moeconf.config.subject import Scope
from moeconf.diagnostics import ConfigError, ConfigWarning, Report
from moeconf.fixes import with_fixes
from moeconf.pipeline import Request, evaluate


class _Signature:
    """Shows a class's fields as its parameters to `help` and to notebooks."""

    def __get__(self, instance: object, cls: type["SelfChecking"]) -> inspect.Signature | None:
        if cls.__init__ is not SelfChecking.__init__:
            return inspect.signature(cls.__init__.__get__(cls))
        keyword = inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [
                inspect.Parameter(name, keyword, default=field.default, annotation=field.annotation)
                for name, field in catalog_of(cls).fields.items()
            ]
        )


class SelfChecking:
    """Makes a dataclass check and resolve itself as it is constructed."""

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    __signature__ = _Signature()
    _scopes: ClassVar[frozenset[Scope]]
    _request = Request()
    _passed: dict[str, Any]
    """The constructor's keywords, which `with_overrides` starts from."""
    _resolved: dict[str, Any]
    """The fields as construction left them, to tell later assignments apart."""

    def __new__(cls, /, *args: Any, **passed: Any) -> Self:
        self = super().__new__(cls)
        self._passed = passed
        # A subclass's generated __init__ would stop at its first unknown keyword.
        if cls.__init__ is not SelfChecking.__init__ and (stray := _stray_keys(cls, passed)):
            fields = catalog_of(cls).fields
            kept = {key: passed[key] for key in passed if key in fields or key in stray}
            raise ConfigError(_check(cls, _own_defaults(cls) | kept, cls._request).errors)
        return self

    def __init__(self, /, **passed: Any) -> None:
        vars(self).update(catalog_of(type(self)).fresh_defaults())
        vars(self).update((key, passed[key]) for key in passed if key in self.__dataclass_fields__)
        self._stray = {key: passed[key] for key in passed if key not in self.__dataclass_fields__}
        self.__post_init__()

    def __post_init__(self) -> None:
        state, defaults = vars(self), catalog_of(type(self)).defaults
        # Read the attributes, not the keywords: a subclass may have edited them by now.
        given = {name: state[name] for name in self._passed if name in defaults}
        for name, default in defaults.items():
            if state[name] is not default and name not in given and state[name] != default:
                given[name] = state[name]
        report = _check(type(self), given | state.pop("_stray", {}), self._request)

        if (reports := state.pop("_reports", None)) is not None:
            reports.append(report)
        if not report.ok or len(report.values) < len(defaults):
            raise ConfigError(report.errors)
        state.update(report.values)
        self._resolved = dict(report.values)
        self._passed = {name: _snapshot(value) for name, value in self._passed.items()}
        if reports is None:
            for found in report.warnings:
                warnings.warn(ConfigWarning(found), stacklevel=3)

    def with_overrides(self, /, **overrides: Any) -> Self:
        """A new config from the values as they were given, edited, and derived again."""
        assigned = {
            name: value
            for name, resolved in self._resolved.items()
            if (value := getattr(self, name)) is not resolved and value != resolved
        }
        report = construct(type(self), self._passed | assigned | overrides, self._request)
        config = config_or_raise(report)
        assert isinstance(config, type(self))
        return config

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain YAML values, from which the constructor builds an equal config."""
        return {name: _plain_copy(value) for name, value in self._items()}

    def _items(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in dataclasses.fields(self)]

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self._items() == other._items()

    def __repr__(self) -> str:
        defaults = catalog_of(type(self)).defaults
        shown = (f"{k}={v!r}" for k, v in self._items() if k not in defaults or v != defaults[k])
        return f"{type(self).__name__}({', '.join(shown)})"


def construct(cls: Any, values: Mapping[str, Any], request: Request) -> Report:
    """Run the constructor for a target, and report instead of raising or warning."""
    if any(not isinstance(key, str) for key in values) or _stray_keys(cls, values):
        return _check(cls, values, request)
    reports: list[Report] = []
    config = cls.__new__(cls, **values)
    vars(config).update(_request=request, _reports=reports)
    try:
        config.__init__(**values)
    except ConfigError as error:
        return reports[0] if reports else Report(error.diagnostics)
    return dataclasses.replace(reports[0], config=config)


def config_or_raise(report: Report) -> Any:
    """Behave as a constructor does: raise the report's errors, or emit its warnings."""
    if report.config is None:
        raise ConfigError(report.errors)
    for found in report.warnings:
        warnings.warn(ConfigWarning(found), stacklevel=3)
    return report.config


def _check(cls: Any, given: Mapping[str, Any], request: Request) -> Report:
    findings, values, unchecked = evaluate(cls, given, request)
    diagnostics = with_fixes(findings, lambda edit: evaluate(cls, {**given, **edit}, request)[0])
    return Report(diagnostics, None, values, unchecked)


def _stray_keys(cls: Any, values: Mapping[str, Any]) -> set[str]:
    """The keys that are neither fields nor parameters of a hand-written `__init__`."""
    stray: set[str] = values.keys() - cls.__dataclass_fields__.keys()
    if stray and cls.__init__ is not SelfChecking.__init__:
        parameters = inspect.signature(cls.__init__).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return set()
        stray -= parameters.keys()
    return stray


def _own_defaults(cls: Any) -> dict[str, Any]:
    """The defaults that a subclass has changed."""
    defaults = catalog_of(cls).defaults
    return {n: getattr(cls, n) for n in defaults if getattr(cls, n, defaults[n]) != defaults[n]}


def _snapshot(value: Any) -> Any:
    """Copy containers, so that a caller's later edits do not reach the config."""
    value = plain(value)
    if isinstance(value, list):
        return [_snapshot(entry) for entry in value]
    return copy.copy(value) if isinstance(value, dict) else value


def _plain_copy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain_copy(entry) for entry in value]
    if dataclasses.is_dataclass(value) and not callable(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain_copy(entry) for key, entry in value.items()}
    return value
