"""Find the text in a script that gives its launches other words.

Each change has a few places, the best first: where its value is written, where its flag is, and the
end of the launch. A place is taken if the edited script starts the same programs with the same
words, but for the ones that were to change.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from moeconf.fixes.launches import Rewording, Setting, settings_in, values_in
from moeconf.fixes.outline import Extent, Outline, Variables
from moeconf.fixes.patch import Blocked, Obstacle
from moeconf.fixes.shell_text import insertions, removals, replacements
from moeconf.fixes.splices import Splice, in_order
from moeconf.fixes.written import WrittenSetting
from moeconf.syntax.commands import Command
from moeconf.syntax.shell.results import Script
from moeconf.syntax.source import Source

_MOST_ANCHORS = 4
_SCRIPT_ARGUMENTS = re.compile(r'"?\$\{?[@*]')


class ScriptEditor:
    def __init__(
        self,
        source: Source,
        sources: Mapping[str, Source],
        script: Script,
        wanted: Mapping[int, Sequence[Rewording]],
    ) -> None:
        """`wanted` has the changes of each launch, by its position in `script.started`."""
        self.outline, self.script, self.wanted = Outline(source), script, wanted
        self.variables = Variables(self.outline, sources)
        self._obstacle = Obstacle.NOT_VERIFIED

    def splices(self, follow: Callable[[list[Splice]], Script | None]) -> list[Splice]:
        """`follow` reads the script with some edits."""
        chosen: list[Splice] = []
        removed: list[Extent] = []
        script: Script | None = self.script
        pending = [(at, change) for at, changes in self.wanted.items() for change in changes]
        # Removals go first and together, since one may take the blanks that another would.
        for position, change in pending:
            if change.old and change.values is None:
                removed.append(self._to_remove(position, change.old))
        if removed:
            chosen = removals(self.outline.text, removed)
            script = follow(chosen)
        for position, change in pending:
            if self._has(script, position, change):
                continue  # as where one variable feeds two of the settings
            if change.values is None:
                raise Blocked(Obstacle.SHARED if script else Obstacle.NOT_VERIFIED)
            self._obstacle = Obstacle.NOT_VERIFIED
            for splice in self._candidates(position, change):
                try:
                    script = follow(in_order([*chosen, splice]))
                except ValueError:
                    continue
                if self._has(script, position, change):
                    chosen.append(splice)
                    break
            else:
                raise Blocked(self._obstacle)
        if not all(self._has(script, *each) for each in pending):
            raise Blocked(Obstacle.NOT_VERIFIED)
        return in_order(chosen)

    def _has(self, script: Script | None, position: int, change: Rewording) -> bool:
        """Whether the change has been made, and none that was not asked for."""
        if script is None or len(script.started) != len(self.script.started):
            return False
        if values_in(script.started[position].command.words).get(change.name) != change.values:
            return False
        for index, (old, new) in enumerate(zip(self.script.started, script.started, strict=True)):
            before, now = values_in(old.command.words), values_in(new.command.words)
            asked = before | {each.name: each.values for each in self.wanted.get(index, ())}
            names = before.keys() | now.keys()
            is_kept = all(now.get(name) in (before.get(name), asked.get(name)) for name in names)
            if not is_kept or _surroundings(old.command) != _surroundings(new.command):
                self._obstacle = Obstacle.SHARED
                return False
        return True

    def _written(self, position: int, setting: Setting) -> WrittenSetting:
        return WrittenSetting(self.script.started[position], setting, self.variables)

    def _candidates(self, position: int, change: Rewording) -> Iterator[Splice]:
        if change.old and change.values:
            old = self._written(position, change.old)
            # Writing a number over `$TP` or `$1` would cut the script off from its caller.
            if old.comes_from_outside():
                raise Blocked(Obstacle.FROM_OUTSIDE)
            if change.is_partial:
                yield from self._inside_the_value(old, change.values[0])
                return
            if (value := old.literal_value(self.outline)) and self._may_edit(value, old):
                yield from replacements(self.outline, value, change.values)
            if old.outline is self.outline and self._is_private(old):
                for extent in old.value_extents():
                    yield from replacements(self.outline, extent, change.values)
        for last in self._last_words(position):
            yield from insertions(self.outline, last, change.added)

    def _inside_the_value(self, old: WrittenSetting, new: str) -> Iterator[Splice]:
        """Change only the characters that differ, so that variables in the others stay."""
        text = "".join(old.setting.values)
        same_start = _common_length(text, new)
        same_end = _common_length(text[same_start:][::-1], new[same_start:][::-1])
        changed = new[same_start : len(new) - same_end]
        end = len(text)
        # Between two pieces, it is the later one that holds the closing brace.
        for piece in reversed(old.pieces):
            start = end - len(piece.text)
            if start <= same_start and len(text) - same_end <= end:
                literal = self.outline.literal(piece)
                if literal and self._may_edit(literal, old):
                    shift = literal.start - start
                    extent = Extent(same_start + shift, len(text) - same_end + shift)
                    yield from replacements(self.outline, extent, [changed])
                return
            end = start

    def _may_edit(self, value: Extent, old: WrittenSetting) -> bool:
        """Whether the text of a value feeds only settings that are to change."""
        if old.holds(self.outline.path, value.start):
            return self._is_private(old)
        variable = self.outline.variable_at(value.start)
        is_unread = any(unread.sourced for unread in self.script.not_followed)
        if variable is None or is_unread:  # a file that was not read may use the variable
            return False
        changing = (
            self._written(position, change.old)
            for position, changes in self.wanted.items()
            for change in changes
            if change.old
        )
        meant = list(filter(self._is_private, changing))
        return not self.variables.consumers(
            variable, lambda path, offset: any(each.holds(path, offset) for each in meant)
        )

    def _is_private(self, written: WrittenSetting) -> bool:
        """Whether the array or string with this setting feeds only launches that are to change."""
        here = written.started.command.words[written.setting.first].location
        commands = (self.script.started[position].command for position in self.wanted)
        launches = {c.location for c in commands if here in (word.location for word in c.words)}
        return self._feeds_at_most(written.variable, len(launches))

    def _feeds_at_most(self, variable: str | None, launches: int) -> bool:
        if variable is None or len(self.variables.consumers(variable)) <= launches:
            return True
        self._obstacle = Obstacle.SHARED
        return False

    def _to_remove(self, position: int, setting: Setting) -> Extent:
        old = self._written(position, setting)
        if old.outline is not self.outline:
            raise Blocked(Obstacle.OTHER_FILE)
        if (extent := old.whole()) is None:
            raise Blocked(Obstacle.FROM_OUTSIDE)
        if not self._is_private(old):
            raise Blocked(Obstacle.SHARED)
        return extent

    def _last_words(self, position: int) -> Iterator[Extent]:
        """Words after which more can be put. The script's own arguments keep the last word."""
        outline, command = self.outline, self.script.started[position].command
        written: list[Extent] = []
        start = outline.offset(command.location)
        if start is not None and self._feeds_at_most(outline.variable_at(start), 1):
            word = outline.word_at(start)
            while word:
                written.append(word)
                word = outline.word_after(word.end)
        own = [word for word in written if not _SCRIPT_ARGUMENTS.match(outline.text, word.start)]
        yield from own[-1:]
        settings = (self._written(position, each) for each in reversed(settings_in(command.words)))
        anchors = (
            extent
            for each in settings
            if each.outline is outline and (extent := each.whole()) and self._is_private(each)
        )
        yield from itertools.islice(anchors, _MOST_ANCHORS)
        if written[-1:] != own[-1:]:
            yield written[-1]
        if start is None and command.location and self._obstacle is Obstacle.NOT_VERIFIED:
            self._obstacle = Obstacle.OTHER_FILE


def _common_length(one: str, other: str) -> int:
    return len(list(itertools.takewhile(bool, map(str.__eq__, one, other))))


def _surroundings(command: Command) -> tuple[Any, ...]:
    """All but the words. A variable that holds a command's words changes with them."""
    variables = {
        name: text
        for name, text in command.variables.items()
        if not re.search(r"(^|\s)(--[A-Za-z]|\+*\w+\.[\w.]+=)", text)
    }
    return command.program, command.folder, command.gpus and command.gpus.text, variables
