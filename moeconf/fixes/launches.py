"""What changes do to the words of a launch, whichever text those words come from."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from moeconf.diagnostics import Location
from moeconf.fixes.documents import with_entries
from moeconf.readers.changes import Change, RemoveFlag, SetEntry, SetFlag, SetOverride
from moeconf.syntax.commands import Word

_OVERRIDE = re.compile(r"(?:\+{0,2}|~)([\w$][\w.@/${}]*+)=")
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*+)(=|$)")


class Setting(NamedTuple):
    """A flag with its values, an override, or a word that is neither."""

    name: str
    values: tuple[str, ...]
    first: int
    last: int
    """The indices of its first and its last word."""
    prefix: str = ""
    """Its first word up to and with the `=`, if the value stands in that word."""


class Rewording(NamedTuple):
    """New values for one setting of a launch."""

    name: str
    values: tuple[str, ...] | None
    """None removes it."""
    old: Setting | None
    added: tuple[str, ...] = ()
    """The words that would give these values at the end of the launch."""
    is_partial: bool = False
    """The value is JSON, most of which stays."""


def settings_in(words: Sequence[Word]) -> list[Setting]:
    settings: list[Setting] = []
    takes_values = False
    for index, word in enumerate(words):
        match = _FLAG.match(word.text) or _OVERRIDE.match(word.text)
        if match and match[0].endswith("="):
            settings.append(Setting(match[1], (word.text[match.end() :],), index, index, match[0]))
            takes_values = False
        elif match or word.splits or not takes_values:
            settings.append(Setting(word.text, (), index, index))
            takes_values = match is not None
        else:
            flag = settings.pop()
            settings.append(flag._replace(values=(*flag.values, word.text), last=index))
    return settings


def values_in(words: Sequence[Word]) -> dict[str, tuple[str, ...]]:
    """What the program is given. Of two settings with one name, the last counts."""
    return {setting.name: setting.values for setting in settings_in(words)}


def rewordings(changes: Iterable[Change], words: Sequence[Word]) -> list[Rewording]:
    settings = settings_in(words)

    def named(*names: str) -> list[Setting]:
        return [setting for setting in settings if setting.name in names]

    found = []
    entries: dict[SetFlag, dict[str, Any]] = {}
    for change in changes:
        match change:
            case SetFlag(name, values, other_names):
                found.append(_flag(name, values, named(name, *other_names)))
            case RemoveFlag(name, other_names):
                found += [Rewording(old.name, None, old) for old in named(name, *other_names)]
            case SetOverride(key, text, sign):
                last = next(reversed(named(key)), None)
                found.append(Rewording(key, (text,), last, (f"{sign}{key}={text}",)))
            case SetEntry(SetFlag() as holder, key, value):
                entries.setdefault(holder, {})[key] = value
    for holder, new in entries.items():
        earlier = named(holder.name, *holder.other_names)
        old_text = " ".join(earlier[-1].values) if earlier else ""
        text = with_entries(old_text, new) if old_text else json.dumps(new)
        found.append(_flag(holder.name, (text,), earlier)._replace(is_partial=bool(old_text)))
    return [each for each in found if each.old is None or each.old.values != each.values]


def _flag(name: str, values: tuple[str, ...], earlier: list[Setting]) -> Rewording:
    old = earlier[-1] if earlier else None
    name = old.name if old else name
    return Rewording(name, values, old, (name, *values))


def reworded(words: Sequence[Word], changes: Sequence[Rewording], at: Location) -> list[Word]:
    """The words after the changes. Those that are added stand `at` that place."""
    result = list(words)
    replaced = [(change.old, change) for change in changes if change.old]
    for old, change in sorted(replaced, key=lambda pair: -pair[0].first):
        texts = change.added
        if old.prefix and change.values and len(change.values) == 1:
            texts = (old.prefix + change.values[0],)
        location = words[old.first].location
        result[old.first : old.last + 1] = [Word(text, location) for text in texts]
    return result + [Word(text, at) for c in changes if c.old is None for text in c.added]
