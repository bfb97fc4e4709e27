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
from moeconf.syntax.commands import Command
from moeconf.syntax.shell.script import Script
from moeconf.syntax.shell.values import Piece, Text, Value
from moeconf.syntax.source import Source

_MOST_ANCHORS = 4
_SCRIPT_ARGUMENTS = re.compile(r'"?\$\{?[@*]')
_VARIABLE = re.compile(r"\$\{?[\w@*]")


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
            if change.values is None:
                removed.append(self._to_remove(position, change))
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

    def _candidates(self, position: int, change: Rewording) -> Iterator[Splice]:
        assert change.values is not None
        if old := change.old:
            self._refuse_outside_values(position, old, takes_value=bool(change.values))
            if change.is_partial:
                yield from self._inside_the_value(position, old, change.values[0])
                return
            yield from self._where_the_value_is(position, old, change.values)
            written = self._value_extents(position, old)
            if written and change.values and self._is_private(written[0].start, position, old):
                for extent in written:
                    yield from replacements(self.outline, extent, change.values)
        for last in self._last_words(position):
            yield from insertions(self.outline, last, change.added)

    def _pieces(self, position: int, setting: Setting) -> list[Piece]:
        """Those of its values."""
        words = self.script.started[position].words[setting.first : setting.last + 1]
        values = [Text(words[0]).slice(len(setting.prefix))] if setting.prefix else words[1:]
        return [piece for value in values for piece in value if piece.text]

    def _refuse_outside_values(self, position: int, setting: Setting, takes_value: bool) -> None:
        """Writing a number over `$TP` or `$1` would cut the script off from its caller."""
        started = self.script.started[position]
        following = started.command.words[setting.last + 1 : setting.last + 2]
        if takes_value and not setting.values and following and following[0].splits:
            raise Blocked(Obstacle.FROM_OUTSIDE)
        for piece in self._pieces(position, setting):
            if piece.unknown or piece.location is None:
                raise Blocked(Obstacle.FROM_OUTSIDE)
            outline = self.variables.outline(piece.location.path)
            start = outline.offset(piece.location) or 0
            if _VARIABLE.match(outline.text, start) and not piece.text.startswith("$"):
                raise Blocked(Obstacle.FROM_OUTSIDE)

    def _literal(self, piece: Piece) -> Extent | None:
        """Where the piece stands letter for letter in the file that may be edited."""
        start = self.outline.offset(piece.location)
        if start is None or not self.outline.text.startswith(piece.text, start):
            return None
        return Extent(start, start + len(piece.text))

    def _where_the_value_is(
        self, position: int, old: Setting, values: tuple[str, ...]
    ) -> Iterator[Splice]:
        pieces = self._pieces(position, old)
        first = self._literal(pieces[0]) if pieces else None
        last = self._literal(pieces[-1]) if pieces else None
        if not (first and last and values):
            return
        extent = Extent(first.start, last.end)
        text = self.outline.text[extent.start : extent.end]
        if text.split() == " ".join(old.values).split() and self._may_edit(extent, position, old):
            yield from replacements(self.outline, extent, values)

    def _inside_the_value(self, position: int, old: Setting, new: str) -> Iterator[Splice]:
        """Change only the characters that differ, so that variables in the others stay."""
        text = "".join(old.values)
        same_start = _common_length(text, new)
        same_end = _common_length(text[same_start:][::-1], new[same_start:][::-1])
        changed = new[same_start : len(new) - same_end]
        end = len(text)
        # Between two pieces, it is the later one that holds the closing brace.
        for piece in reversed(self._pieces(position, old)):
            start = end - len(piece.text)
            if start <= same_start and len(text) - same_end <= end:
                literal = self._literal(piece)
                if literal and self._may_edit(literal, position, old):
                    shift = literal.start - start
                    extent = Extent(same_start + shift, len(text) - same_end + shift)
                    yield from replacements(self.outline, extent, [changed])
                return
            end = start

    def _may_edit(self, value: Extent, position: int, setting: Setting) -> bool:
        """Whether the text of a value feeds only settings that are to change."""
        beside_its_flag = self._value_extents(position, setting)
        if any(extent.start <= value.start < extent.end for extent in beside_its_flag):
            return self._is_private(value.start, position, setting)
        variable = self.outline.variable_at(value.start)
        is_unread = any(unread.sourced for unread in self.script.not_followed)
        if variable is None or is_unread:  # a file that was not read may use the variable
            return False
        meant = [
            (path, extent)
            for at, changes in self.wanted.items()
            for change in changes
            if change.old and (path := self._path_of(at, change.old))
            for extent in self._value_extents(at, change.old, path)[-1:]
            if self._is_private(extent.start, at, change.old, path)
        ]

        def is_meant(path: str, offset: int) -> bool:
            return any(path == where and start <= offset < end for where, (start, end) in meant)

        return not self.variables.consumers(variable, is_meant)

    def _is_private(
        self, offset: int, position: int, setting: Setting | None, path: str | None = None
    ) -> bool:
        """Whether the array or string at `offset`, if it is in one, feeds only these launches."""
        variable = self.variables.outline(path or self.outline.path).variable_at(offset)
        if variable is None:
            return True
        commands = [self.script.started[at].command for at in self.wanted]
        if setting:
            here = self.script.started[position].command.words[setting.first].location
            commands = [c for c in commands if here in (word.location for word in c.words)]
        launches = {command.location for command in commands} if setting else {position}
        if len(self.variables.consumers(variable)) <= len(launches):
            return True
        self._obstacle = Obstacle.SHARED
        return False

    def _name_end(self, position: int, setting: Setting) -> Piece:
        """The last character before the value: that of the flag, or the `=`."""
        word: Value = self.script.started[position].words[setting.first]
        length = len(setting.prefix or setting.name)
        return (Text(word).slice(length - 1, length) or (Piece(""),))[0]

    def _path_of(self, position: int, setting: Setting) -> str | None:
        location = self._name_end(position, setting).location
        return location.path if location else None

    def _value_extents(
        self, position: int, setting: Setting, path: str | None = None
    ) -> list[Extent]:
        """What may stand for the values beside their flag, the shortest first.

        One variable may hold several of them. For a switch, it is the empty text after the flag.
        """
        outline = self.variables.outline(path or self.outline.path)
        name_end = self._name_end(position, setting)
        offset = outline.offset(name_end.location)
        if (
            offset is None
            or not name_end.text
            or not outline.text.startswith(name_end.text, offset)
        ):
            return []
        offset += 1
        if setting.prefix:
            word = self._word(outline, offset, self._pieces(position, setting))
            return [word] if word else []
        if outline.quote_at(offset) and not outline.quote_at(offset + 1):
            offset += 1
        if not setting.values:
            return [Extent(offset, offset)]
        extents: list[Extent] = []
        for value in self.script.started[position].words[setting.first + 1 : setting.last + 1]:
            blanks = re.compile(r"(?:\s|\\{1,2}\n)*+").match(outline.text, offset)
            word = self._word(outline, blanks.end(), value) if blanks else None
            if word is None or (extents and not _may_hold(outline, word, value)):
                break
            extents.append(Extent(extents[0].start if extents else word.start, word.end))
            offset = word.end
        return extents

    def _word(self, outline: Outline, start: int, pieces: Sequence[Piece]) -> Extent | None:
        """The word at `start`. If that is all of `pieces`, it may hold any character."""
        is_here = len(pieces) == 1 and outline.offset(pieces[0].location) == start
        if is_here and outline.text.startswith(pieces[0].text, start):
            return Extent(start, start + len(pieces[0].text))
        return outline.word_at(start)

    def _whole(self, position: int, setting: Setting) -> Extent | None:
        """The flag and its values, with the quotes that hold nothing else."""
        outline, started = self.outline, self.script.started[position]
        name = self._literal(
            next(filter(lambda p: p.text, started.words[setting.first]), Piece(""))
        )
        extents = self._value_extents(position, setting)
        if name is None or not extents or extents[-1].end < name.start:
            return None
        start, end = name.start, extents[-1].end
        quote = outline.quote_at(start)
        if quote and outline.starts_a_token(start - 1):
            if not outline.quote_at(end):
                return Extent(start - 1, end)
            if outline.text.startswith(quote, end):
                return Extent(start - 1, end + 1)
        if quote and not outline.quote_at(end):  # the flag ends a string that holds more
            return Extent(start, end - 1)
        return Extent(start, end)

    def _to_remove(self, position: int, change: Rewording) -> Extent:
        assert change.old
        if (extent := self._whole(position, change.old)) is None:
            is_here = self._path_of(position, change.old) == self.outline.path
            raise Blocked(Obstacle.FROM_OUTSIDE if is_here else Obstacle.OTHER_FILE)
        if not self._is_private(extent.start, position, change.old):
            raise Blocked(Obstacle.SHARED)
        return extent

    def _last_words(self, position: int) -> Iterator[Extent]:
        """Words after which more can be put. The script's own arguments keep the last word."""
        outline, command = self.outline, self.script.started[position].command
        written: list[Extent] = []
        start = outline.offset(command.location)
        if start is not None and self._is_private(start, position, None):
            word = outline.word_at(start)
            while word:
                written.append(word)
                word = outline.word_after(word.end)
        own = [word for word in written if not _SCRIPT_ARGUMENTS.match(outline.text, word.start)]
        yield from own[-1:]
        anchors = (
            extent
            for setting in reversed(settings_in(command.words))
            if (extent := self._whole(position, setting))
            and self._is_private(extent.start, position, setting)
        )
        yield from itertools.islice(anchors, _MOST_ANCHORS)
        if written[-1:] != own[-1:]:
            yield written[-1]
        if start is None and command.location and self._obstacle is Obstacle.NOT_VERIFIED:
            self._obstacle = Obstacle.OTHER_FILE


def _common_length(one: str, other: str) -> int:
    return len(list(itertools.takewhile(bool, map(str.__eq__, one, other))))


def _may_hold(outline: Outline, word: Extent, value: Value) -> bool:
    """Whether a flag's later value is this word, and did not come with a variable before it."""
    offsets = (outline.offset(piece.location) for piece in value)
    return any(offset is not None and word.start <= offset < word.end for offset in offsets)


def _surroundings(command: Command) -> tuple[Any, ...]:
    """All but the words. A variable that holds a command's words changes with them."""
    variables = {
        name: text
        for name, text in command.variables.items()
        if not re.search(r"(^|\s)(--[A-Za-z]|\+*\w+\.[\w.]+=)", text)
    }
    return command.program, command.folder, command.gpus and command.gpus.text, variables
