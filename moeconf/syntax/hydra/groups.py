"""The option that each group gets, among `defaults:` lists, their overrides and the command's."""

from typing import Any, NamedTuple

from moeconf.config.plain import show
from moeconf.diagnostics import Location
from moeconf.rules.hydra import BAD_DEFAULTS
from moeconf.syntax.hydra.entries import Choice, check_options
from moeconf.syntax.hydra.overrides import Override
from moeconf.syntax.hydra.tree import Unsettled
from moeconf.syntax.limits import Refusal


class _Request(NamedTuple):
    """To give a group another option, or to delete it."""

    options: Any
    location: Location | None
    is_absolute: bool = False


class Groups:
    def __init__(self) -> None:
        self.appended: list[tuple[dict[str, Any], Location | None]] = []
        """The entries that `+group=option` adds to the primary config's list."""
        self._overrides: dict[str, _Request] = {}
        self._deletions: dict[str, _Request] = {}
        self._selected: dict[str, Any] = {}
        self._met: set[str] = set()
        self._deleted: set[str] = set()
        self._leaves: set[str] = set()

    def take(self, override: Override) -> None:
        """Heed an override of the command line. These come first, and so win over the files'."""
        sign, name, options, location = override
        if isinstance(options, Unsettled):
            raise options
        if sign == "++" or (options is None and sign != "~"):
            message = f"{show(name)} is a group, which takes neither ++ nor null"
            hint = "Write group=option to choose, +group=option to add, or ~group to delete."
            raise Refusal(BAD_DEFAULTS, message, location, hint)
        check_options(name, options, location)
        if sign == "~":
            self._deletions[name] = _Request(options, location)
        elif sign == "+":
            self.appended.append(({name: options}, location))
        else:
            self._overrides[name] = _Request(options, location)

    def override(self, choice: Choice, is_absolute: bool) -> None:
        """Heed an `override` entry, unless one for that group was met before."""
        if choice.position.group[:1] != ("hydra",):
            request = _Request(choice.options, choice.location, is_absolute)
            self._overrides.setdefault(choice.name, request)

    def overridden(self, choice: Choice) -> Choice:
        if choice.name not in self._overrides:
            return choice
        self._met.add(choice.name)
        return choice._replace(options=self._overrides[choice.name].options)

    def select(self, choice: Choice) -> bool:
        """Record the one option of a group. False if the command line has deleted the group."""
        if not choice.name:
            return True
        deletion = self._deletions.get(choice.name)
        if deletion and deletion.options in (None, choice.options):
            self._deleted.add(choice.name)
            return False
        if self._selected.setdefault(choice.name, choice.options) != choice.options:
            raise _chosen_twice(choice)
        return True

    def count_leaf(self, choice: Choice) -> None:
        """Hydra refuses even the same option twice, if its file has no list of its own."""
        if choice.name in self._leaves:
            raise _chosen_twice(choice)
        if choice.name:
            self._leaves.add(choice.name)

    def chosen(self) -> dict[str, Any]:
        return {name: each.options for name, each in self._overrides.items()} | self._selected

    def check_used(self, may_be_part: bool) -> None:
        """A file that `may_be_part` of another config may override `/group`, which that one has."""
        for name, request in self._overrides.items():
            if name not in self._met and not (may_be_part and request.is_absolute):
                message = f"no `defaults:` list has a group {show(name)} to override"
                hint = "Add the group with `- group: option` in the list, or with +group=option."
                raise Refusal(BAD_DEFAULTS, message, request.location, hint)
        for name, request in self._deletions.items():
            if name not in self._deleted:
                message = f"no `defaults:` list has such a group {show(name)} to delete"
                raise Refusal(BAD_DEFAULTS, message, request.location, "Remove the override.")


def _chosen_twice(choice: Choice) -> Refusal:
    message = f"the `defaults:` lists choose an option of {show(choice.name)} twice"
    hint = f"Write the later one as `override {choice.name}: option`."
    return Refusal(BAD_DEFAULTS, message, choice.location, hint)
