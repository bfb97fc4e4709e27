"""The expansion of words into the arguments that a command gets."""

import re

from moeconf.rules.files import PAST_A_LIMIT
from moeconf.syntax.limits import MAX_BYTES, Refusal
from moeconf.syntax.shell.arithmetic import BadExpression
from moeconf.syntax.shell.arrays import as_scalar
from moeconf.syntax.shell.braces import brace_expanded
from moeconf.syntax.shell.context import Context
from moeconf.syntax.shell.files import Files
from moeconf.syntax.shell.globs import with_files
from moeconf.syntax.shell.guards import Guards
from moeconf.syntax.shell.parameters import Expanded, Parameters
from moeconf.syntax.shell.state import State
from moeconf.syntax.shell.streams import Streams
from moeconf.syntax.shell.tokens import Arithmetic, Expansion, Parameter, Parts, Substitution
from moeconf.syntax.shell.values import (
    HOLE,
    Mode,
    NotKnown,
    Piece,
    Text,
    Value,
    location_of,
    unknown,
    unknown_word,
    unknown_words,
)
from moeconf.syntax.shell.variables import BLANKS, cause_of

# These stand between the elements of an array, and are told by identity.
_BREAK = Piece(" ", mode="expanded")
_JOINING_BREAK = Piece(" ", mode="expanded")
_FILLER = Piece("")
"""Ends a field that a separator other than a blank has made, and that may be empty."""
_TILDE = re.compile(r"~[\w+-]*+(?=/|\Z)")
UNMODELLED_OPTION = "unmodelled"
"""The option that is on once the script has set one that is not followed."""


class Expander(Parameters):
    def __init__(self, state: State, guards: Guards, context: Context) -> None:
        super().__init__(state, guards, context)
        self.files = Files(self)
        self.streams = Streams(self.files)

    def substitute(self, what: Substitution, part: Expansion) -> Value:
        raise NotImplementedError

    def value(self, parts: Parts, testing: bool = False) -> Value:
        """A word that is not split, as on the right of an assignment."""
        pieces = self.pieces(parts, testing)
        for index, piece in enumerate(pieces):
            if piece is _BREAK:
                pieces[index] = Piece(" ")
            elif piece is _JOINING_BREAK:
                separator = self.separators()[:1]
                pieces[index] = unknown("$IFS", None)[0] if separator == HOLE else Piece(separator)
        return tuple(pieces)

    def fields(self, parts: Parts, testing: bool = False) -> list[Value]:
        """The arguments that a word becomes. `testing` takes an unnamed variable as unset."""
        return [
            argument
            for word in brace_expanded(parts, self.steps)
            for field in self.split(self.pieces(word, testing))
            for argument in with_files(field, self.files)
        ]

    def split(self, pieces: list[Piece]) -> list[Value]:
        if len(pieces) == 1 and pieces[0].mode != "expanded":
            return [(pieces[0],)]
        fields: list[list[Piece]] = [[]]
        separators = self.separators()
        for piece in pieces:
            if piece is _BREAK or piece is _JOINING_BREAK:
                fields.append([])
            elif piece.mode != "expanded" or piece.unknown or _is_one_word(piece, separators):
                fields[-1].append(piece)
            elif HOLE in separators:
                fields[-1] += unknown(piece.text or "$IFS", piece.location)
            else:
                self._split_piece(piece, separators, fields)
        return [tuple(field) for field in fields if field]

    def _split_piece(self, piece: Piece, separators: str, fields: list[list[Piece]]) -> None:
        text, start = Text([piece]), 0
        for match in re.finditer(field_separator(separators), piece.text):
            fields[-1] += text.slice(start, match.start())
            # Blanks at the end of the piece before belong to this separator.
            follows_blanks = not fields[-1] and len(fields) > 1 and fields[-2][-1:] != [_FILLER]
            if match[0].strip(BLANKS) and not (match.start() == 0 and follows_blanks):
                fields[-1].append(_FILLER)
            fields.append([])
            start = match.end()
            self.spend(0.2)
        fields[-1] += text.slice(start)

    def pieces(self, parts: Parts, testing: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for index, part in enumerate(parts):
            if isinstance(part, Expansion):
                expanded = self._expanded(part, testing)
                if len(parts) > 1 and len(expanded) > 2:
                    _close_doubtful_gaps(expanded, parts, index)
                pieces += expanded
            elif index == 0 and part.mode == "plain" and part.text.startswith("~"):
                pieces += self._with_home(part, is_whole_word=len(parts) == 1)
            else:
                pieces.append(part)
        self.spend(len(parts) / 10)
        return pieces

    def _with_home(self, piece: Piece, is_whole_word: bool) -> Value:
        tilde = _TILDE.match(piece.text)
        if tilde is None or not (is_whole_word or "/" in piece.text):
            return (piece,)
        if tilde[0] == "~":
            home = as_scalar(self.get("HOME"))
            home = home or unknown_word("~", piece.location, (cause_of("HOME"),))
        elif "/" in piece.text or tilde[0] in ("~+", "~-"):
            home = unknown_word(tilde[0], piece.location)
        else:  # no user's name, but Hydra's way to delete a key
            return (piece,)
        return (*(each.in_mode("quoted") for each in home), *Text([piece]).slice(tilde.end()))

    def _expanded(self, part: Expansion, testing: bool) -> list[Piece]:
        first_default = len(self.defaults_read)
        expanded = self._values_of(part, testing)
        self.steps.spend(sum(map(len, expanded.values)) / 3, part.location)
        mode: Mode = "quoted" if part.quoted else "expanded"
        pieces: list[Piece] = []
        for index, value in enumerate(expanded.values):
            if index:
                pieces.append(_JOINING_BREAK if expanded.joins else _BREAK)
            if part.quoted and not value:
                value = (Piece(""),)
            for piece in value:
                if piece is _BREAK or piece is _JOINING_BREAK:
                    pieces.append(piece)
                elif expanded.keeps_quotes and piece.mode == "quoted":
                    pieces.append(piece.in_mode("quoted", part.location))
                else:
                    pieces.append(piece.in_mode(mode, part.location))
        size = sum([len(piece.text) for piece in pieces])
        if size > MAX_BYTES:
            raise Refusal(PAST_A_LIMIT, "a value grows past the limit of 2 MiB", part.location)
        self.steps.spend(size / 200, part.location)
        defaults = () if isinstance(part.what, Parameter) else self.defaults_read[first_default:]
        if defaults and (location := location_of(tuple(pieces))):
            self.defaults[location] = tuple(dict.fromkeys(defaults))
        return pieces

    def _values_of(self, part: Expansion, testing: bool) -> Expanded:
        what = part.what
        try:
            if self.state.options.get(UNMODELLED_OPTION):
                raise NotKnown
            if isinstance(what, Parameter):
                return self.parameter(what, part, testing)
            if isinstance(what, Arithmetic):
                return Expanded([self._sum(what, part)])
            return Expanded([self.substitute(what, part)])
        except NotKnown as error:
            make = unknown_words if _may_be_a_list(what) else unknown
            return Expanded([make(part.text, part.location, error.causes)])

    def _sum(self, what: Arithmetic, part: Expansion) -> Value:
        try:
            return (Piece(str(self.calculate(self.value(what.parts))), part.location),)
        except NotKnown as error:
            if isinstance(error, BadExpression):
                self.may_abort()
            return unknown_word(part.text, part.location, error.causes)


def _close_doubtful_gaps(pieces: list[Piece], parts: Parts, index: int) -> None:
    """If an unknown end of a list is empty, the word's other parts join the element beside it."""

    def is_doubtful(end: Piece, gap: Piece) -> bool:
        is_a_gap = gap.text == " " and gap.mode == "expanded"
        return is_a_gap and bool(end.unknown) and not end.is_filled

    before, after = parts[:index][-1:], parts[index + 1 :][:1]
    if after and not after[0].text[:1].isspace() and is_doubtful(pieces[-1], pieces[-2]):
        del pieces[-2]
    if before and not before[0].text[-1:].isspace() and is_doubtful(pieces[0], pieces[1]):
        del pieces[1]


def _is_one_word(piece: Piece, separators: str) -> bool:
    """A quick test for the common case."""
    return separators == BLANKS and piece.text.isalnum()


def _may_be_a_list(what: Parameter | Substitution | Arithmetic) -> bool:
    if not isinstance(what, Parameter) or what.prefix == "#":
        return False
    is_indirect = what.prefix == "!" and not what.subscript
    return is_indirect or what.name == "@" or [p.text for p in what.subscript or ()] == ["@"]


def field_separator(characters: str) -> str:
    """A pattern for what ends a field, given `IFS`."""
    blanks = "".join(blank for blank in BLANKS if blank in characters)
    others = re.escape("".join(sorted({*characters[:99]} - {*BLANKS})))
    if blanks and others:
        return f"[{blanks}]*+[{others}][{blanks}]*+|[{blanks}]++"
    if blanks:
        return f"[{blanks}]++"
    return f"[{others}]" if others else "(?!)"
