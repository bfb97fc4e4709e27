"""A trainer's own settings, as its rules read them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Edit, Location
from moeconf.rules.declare import Problem


class Setting:
    """Stands in a view's class. A value that was read stands in the instance, and hides it."""

    def __init__(self, key: str, default: Any) -> None:
        self.key, self.default = key, default

    def __get__(self, view: object, owner: type) -> Self:
        if view is None:
            return self
        raise Unknown(self.key)


def setting(key: str, default: Any = ...) -> Any:
    """Declare the key from which `Keys.read_view` reads an attribute, as the annotated type.

    The key is a template for the view's other attributes, as in "{role}.batch_size".
    """
    return Setting(key, default)


class View:
    """A subclass declares each setting as an annotated attribute.

    Reading one that could not be read raises `Unknown`, which skips the rule. A misspelt name is
    an error for mypy, and an AttributeError.
    """

    scope: ClassVar[str]
    """That of the rules which read this view."""

    def __init__(
        self, values: Mapping[str, Any], locations: Mapping[str, Location | None] = {}
    ) -> None:
        declared = type(self).__annotations__
        vars(self).update((name, values[name]) for name in declared if name in values)
        self._locations = locations

    @classmethod
    def of(cls, subject: Subject) -> Self:
        view: Self = subject.views[cls.scope]
        return view

    def key(self, name: str) -> str:
        """The trainer's key behind an attribute that is a `setting`."""
        declared: Setting = getattr(type(self), name)
        return declared.key.format_map(vars(self)).lstrip(".")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise Unknown(name) if name in type(self).__annotations__ else AttributeError(name)

    def problem(
        self, message: str, *keys: str, hint: str | None = None, fix: Edit | None = None
    ) -> Problem:
        """A problem at the first of `keys` that the file states."""
        location = next(filter(None, map(self._locations.get, keys)), None)
        return Problem(message, keys, hint, [fix] if fix else [], location)
