"""What trainers check of their own settings as they start."""

from typing import Any

from moeconf.config.subject import Unknown
from moeconf.diagnostics import Edit, Location
from moeconf.rules.declare import Problem


class TrainerSettings:
    """A trainer's settings as its checks see them. One that was not read is `Unknown`."""

    def __init__(self, values: dict[str, Any], locations: dict[str, Location | None]) -> None:
        self._values, self._locations = values, locations

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise Unknown(key)
        return self._values[key]

    def problem(
        self, message: str, *keys: str, hint: str | None = None, fix: Edit | None = None
    ) -> Problem:
        """A problem at the first of `keys` that the file states."""
        location = next(filter(None, map(self._locations.get, keys)), None)
        return Problem(message, keys, hint, [fix] if fix else [], location)
