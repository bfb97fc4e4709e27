"""Cut a script into words and operators, and each word into the parts that bash expands.

tree-sitter-bash gets words wrong where launch scripts are delicate: it splits a word at a line
continuation, drops a backslash before a space, and fails on defaults such as `${X:-[1,2]}`.
"""

import dataclasses
import re
from typing import Any, NamedTuple

from moeconf.diagnostics import Location
from moeconf.rules.files import BAD_SYNTAX
from moeconf.syntax.limits import Refusal
from moeconf.syntax.shell.escapes import AS_IN_C, unescaped
from moeconf.syntax.shell.steps import Steps
from moeconf.syntax.shell.values import (
    Mode,
    NotKnown,
    Piece,
    Text,
    Value,
    rewritten,
    text_of,
    unknown,
    unknown_word,
    without,
)


class Parameter(NamedTuple):
    """`$name`, or `${<prefix>name[index]<operator>operand/replacement}`."""

    name: str
    prefix: str = ""
    subscript: "Parts | None" = None
    operator: str = ""
    operand: "Parts" = ()
    replacement: "Parts" = ()


class Substitution(NamedTuple):
    tokens: "list[Token]"
    direction: str = ""
    """`<` or `>` for a process substitution."""


class Arithmetic(NamedTuple):
    parts: "Parts"


class Expansion(NamedTuple):
    what: Parameter | Substitution | Arithmetic
    quoted: bool
    text: str
    location: Location | None


Parts = tuple[Piece | Expansion, ...]


@dataclasses.dataclass(slots=True)
class Token:
    kind: str
    """An operator, or `word`, `redirect`, `input` (a here-document), `[[` or `((`."""
    text: str
    location: Location | None
    gap: str = ""
    """The blanks, comments and line breaks since the last word."""
    parts: Parts = ()
    inner: "list[Token] | None" = None
    """The elements of an array, or the words of a test."""
    operator: str = ""
    """That of a redirection, with its descriptor."""
    source: Text | None = None
    start: int = 0
    end: int = 0

    def as_written(self) -> Value:
        return self.source.slice(self.start, self.end) if self.source else ()


_BLANK = re.compile(r"(?:[ \t]++|\\\n|\\\Z|#[^\n]*+)*+")
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|[;&|()\n]")
_REDIRECT = re.compile(r"(?:\d*+|\{\w++\})(<<<|<<-?|<[&>]?|>[>&|]?)(?!\()|&>>?")
# What a template leaves to be filled in: <path to the data>.
_PLACEHOLDER = re.compile(r"<[A-Za-z/][^<>\n|&;$]{0,100}(?<!\s)(?<!\s\d)>(?![>&\w])")
_PARAMETER = re.compile(r"([#!](?=[\w@*]))?([A-Za-z_]\w*+|\d++|[-@*#?$!])", re.A)
_SHORT_PARAMETER = re.compile(r"[A-Za-z_]\w*+|[-\d@*#?$!]", re.A)
_MODIFIER = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@*]|")
_ARRAY_START = re.compile(r"[A-Za-z_]\w*+\+?=", re.A)
_KEY_WITH_BLANKS = re.compile(r"(\w*+)\[[\w$]++ [\w$ +*-]{1,80}+\]\+?=", re.A)
_PLAIN_WORD = re.compile(r"[\w./=:,+-]++(?=[ \t\n;])")
_PLAIN = re.compile(r"""[^\s\\'"$`;&|()<>\[\]{}/]++|.""", re.S)
_ANSI = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.S)
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*+)`", re.S)
# `ps` and logs print these flags' values without the quotes that bash would need.
_PATTERN_FLAG = r"--[a-z-]*(layout|freq|pattern|window-size)"
_WORD_END = " \t\n;&|()<>"
_CLOSERS = {"(": ")", "[": "]"}
_BEFORE_A_COMMAND = ("if", "then", "elif", "else", "while", "until", "do", "!", "{")
_TEST_OPERATOR = re.compile(r"&&|\|\||[;&|()<>\n]")
_NESTING = {"(": 1, ")": -1}
_LONGEST_SHOWN = 100
_CASES = {"case": 1, "esac": -1}


class Scanner:
    def __init__(self, source: Text, steps: Steps, pasted: bool = False) -> None:
        self.source, self.text, self.steps, self.at = source, source.text, steps, 0
        self.pasted = pasted
        self._documents: list[tuple[Token, bool]] = []

    def tokens(self, opened: int | None = None) -> list[Token]:
        """Up to the end, or to the parenthesis that closes the one at `opened`."""
        tokens: list[Token] = []
        depth = cases = 0
        last_word = self.at
        while self._take(_BLANK) and self.at < len(self.text):
            start = self.at
            first = not tokens or tokens[-1].kind != "word" or tokens[-1].text in _BEFORE_A_COMMAND
            token = self._token(first)
            token.source, token.start, token.end = self.source, start, self.at
            if token.kind == ")" and opened is not None and not depth and not cases:
                return tokens
            depth = max(0, depth + _NESTING.get(token.kind, 0))
            if first:
                cases = max(0, cases + _CASES.get(token.text, 0))
            if token.kind != "\n":
                token.gap, last_word = self.text[last_word:start], self.at
            if token.kind in (";", "\n") and [t.text for t in tokens[-3::2]] == ["for", "in"]:
                tokens.append(Token("word", "", token.location))  # the grammar wants a list
            tokens.append(token)
        if opened is not None:
            raise self._unclosed("a parenthesis", opened)
        return tokens

    def _token(self, first: bool) -> Token:
        start, location = self.at, self.source.locate(self.at)
        self.steps.scan(location)
        if self.pasted and self._at_bare_pattern():
            return self._word(" \t\n")
        if plain := self._take(_PLAIN_WORD):  # most are, and need none of the tests below
            return Token(
                "word", plain[0], location, parts=self._literal(start, self.at, quoted=False)
            )
        if self.text.startswith("((", start) and (parts := self._arithmetic(start + 2)) is not None:
            return Token("((", self.text[start : self.at], location, parts=parts)
        if first and re.match(r"\[\[\s", self.text[start : start + 3]):
            words = self._test()
            return Token("[[", self.text[start : self.at], location, inner=words)
        if not _PLACEHOLDER.match(self.text, start) and (redirect := self._take(_REDIRECT)):
            return self._redirect(redirect[1], redirect[0], location)
        if operator := self._take(_OPERATOR):
            if operator[0] == "\n":
                self._here_documents()
            return Token(operator[0], operator[0], location)
        if (key := _KEY_WITH_BLANKS.match(self.text, start)) and (first or not key[1]):
            parts = self.parts("]") + self.parts(_WORD_END)
            return Token("word", self.text[start : self.at], location, parts=parts)
        token = self._word()
        if self.text.startswith("(", self.at) and _ARRAY_START.fullmatch(token.text):
            self.at += 1
            token.inner = [word for word in self.tokens(self.at - 1) if word.kind != "\n"]
            if stray := next((word for word in token.inner if word.kind != "word"), None):
                raise Refusal(
                    BAD_SYNTAX, f"an array cannot hold a bare {stray.text}", stray.location
                )
        return token

    def _at_bare_pattern(self) -> bool:
        before, ahead = self.text[max(0, self.at - 80) : self.at], self.text[self.at : self.at + 80]
        follows = re.search(rf"{_PATTERN_FLAG}[\s\\]+\Z", before) and ahead[0] not in "\n|;&"
        return bool(follows or re.match(f"{_PATTERN_FLAG}=", ahead))

    def _word(self, ends: str = _WORD_END) -> Token:
        start = self.at
        parts = self.parts(ends)
        return Token("word", self.text[start : self.at], self.source.locate(start), parts=parts)

    def _redirect(self, operator: str | None, written: str, location: Location | None) -> Token:
        self._take(_BLANK)
        token = self._word()
        if not token.text:
            raise Refusal(BAD_SYNTAX, f"no file follows {written}", location)
        if operator in ("<<", "<<-"):
            self._documents.append((token, operator == "<<-"))
        elif operator == "<<<":
            token.parts += (Piece("\n"),)
        token.kind = "input" if operator in ("<<", "<<-", "<<<") else "redirect"
        token.operator = written
        if token.kind == "redirect":
            token.text = f"{written}{token.text}"
        return token

    def _here_documents(self) -> None:
        for token, indented in self._documents:
            name = re.sub(r"""['"\\]""", "", token.text)
            indent = r"\t*+" if indented else ""
            last_line = re.compile(rf"^{indent}{re.escape(name)}$|\Z", re.M)
            end = last_line.search(self.text, self.at)
            assert end
            body = self.source.slice(self.at, end.start())
            if indented:
                body = without(body, r"(?m)^\t+")
            if name == token.text:
                token.parts = Scanner(Text(body), self.steps).parts("", quoted=True)
            else:
                token.parts = tuple(piece.in_mode("quoted") for piece in body)
            self.at = end.end()
        self._documents = []

    def _test(self) -> list[Token]:
        opened, words = self.at, list[Token]()
        self.at += 2
        while self._take(_BLANK) and self.at < len(self.text):
            if words and words[-1].text == "=~":
                words.append(self._word(" \t\n"))
            elif operator := self._take(_TEST_OPERATOR):
                if operator[0] != "\n":
                    words.append(Token("word", operator[0], None, parts=(Piece(operator[0]),)))
            elif (word := self._word()).text == "]]":
                return words
            else:
                words.append(word)
        raise self._unclosed("a [[", opened)

    def parts(self, ends: str, quoted: bool = False, nests: str = "") -> Parts:
        """Up to one of `ends` that no quote hides, and that no bracket of `nests` has opened."""
        parts: list[Piece | Expansion] = []
        text, depth, run = self.text, 0, self.at

        def flush() -> None:
            parts.extend(self._literal(run, self.at, quoted))

        while self.at < len(text):
            character = text[self.at]
            special = character in '\\$`"' or (character == "'" and not quoted)
            if character in "<>" and ends == _WORD_END:
                special = text.startswith("(", self.at + 1) or bool(
                    _PLACEHOLDER.match(text, self.at)
                )
            if character == "(" and ends == _WORD_END and self.at > run:
                special = text[self.at - 1] in "@!+*?"  # an extended pattern
            if character in ends and not depth and (character == '"' or not special):
                break
            if special and not (character == '"' and not ends):
                flush()
                self.steps.scan(None)
                parts += self._special(character, quoted, ends)
                run = self.at
            else:
                if character == nests:
                    depth += 1
                elif character == _CLOSERS.get(nests):
                    depth -= 1
                self._take(_PLAIN)
        flush()
        return tuple(parts)

    def _special(self, character: str, quoted: bool, ends: str) -> Parts:
        start = self.at
        self.at += 1
        if character == "\\":
            following = self.text[self.at : self.at + 1]
            if quoted and following not in "\\$`\n" + ('"' + ends if ends else ""):
                return self._literal(start, self.at, quoted=True)
            self.at += len(following)
            return () if following == "\n" else self._literal(start + 1, self.at, quoted=True)
        if character == "'":
            self.at = self.text.find("'", self.at) + 1
            if not self.at:
                raise self._unclosed("a quote", start)
            return self._literal(start + 1, self.at - 1, quoted=True) or (self._empty(start),)
        if character == '"':
            return self._closed('"', start, "a quote", quoted=True) or (self._empty(start),)
        if character in "<>" and self._skip("("):
            return self._expansion(Substitution(self.tokens(start), character), start, quoted=True)
        if character in "<>":  # a placeholder
            self.at = self.text.index(">", start) + 1
            placeholder = unknown_word(self.text[start : self.at], self.source.locate(start))
            return (placeholder[0].in_mode("quoted"),)
        if character == "(":  # an extended pattern
            self.tokens(start)
            return (unknown(self.text[start : self.at], self.source.locate(start))[0],)
        if not quoted and (ansi := _ANSI.match(self.text, start)):
            self.at = ansi.end()
            return self._with_escapes(start)
        what = self._backticks(start) if character == "`" else self._dollar(start, quoted)
        if what is None:
            translated = not quoted and self.text.startswith('"', self.at)
            return () if translated else self._literal(start, self.at, quoted)
        return self._expansion(what, start, quoted)

    def _expansion(
        self, what: Parameter | Substitution | Arithmetic, start: int, quoted: bool
    ) -> Parts:
        written = self.source.slice(start, min(self.at, start + _LONGEST_SHOWN))
        return (Expansion(what, quoted, text_of(written), self.source.locate(start)),)

    def _with_escapes(self, start: int) -> Parts:
        """`$'...'`."""
        try:
            value = unescaped(self.source.slice(start + 2, self.at - 1), AS_IN_C)
        except NotKnown:
            value = unknown(text_of(self.source.slice(start, self.at)), self.source.locate(start))
        return tuple(piece.in_mode("quoted") for piece in value) or (self._empty(start),)

    def _backticks(self, start: int) -> Substitution:
        if not (match := _BACKTICKS.match(self.text, start)):
            raise self._unclosed("a backtick", start)
        self.at = match.end()
        body = self.source.slice(start + 1, self.at - 1)
        body = rewritten(body, r"\\([\\`$])", lambda escape: escape[1])
        return Substitution(Scanner(Text(body), self.steps).tokens())

    def _dollar(self, start: int, quoted: bool) -> Parameter | Substitution | Arithmetic | None:
        if (
            self.text.startswith("((", self.at)
            and (parts := self._arithmetic(start + 3)) is not None
        ):
            return Arithmetic(parts)
        if name := self._take(_SHORT_PARAMETER):
            return Parameter(name[0])
        if self._skip("("):
            return Substitution(self.tokens(start))
        if self._skip("["):
            return Arithmetic(self._closed("]", start, "a bracket", quoted=True, nests="["))
        if not self._skip("{"):
            return None
        prefix, name = match.groups("") if (match := self._take(_PARAMETER)) else ("", "")
        subscript = self._closed("]", start, "a bracket", nests="[") if self._skip("[") else None
        operator = self._take(_MODIFIER)[0]
        quoted = quoted and operator[-1:] in ("-", "=", "+", "?")
        if operator.startswith("/"):
            pattern = self.parts("/}")
            self._skip("/")
            replacement = self._closed("}", start, "a brace", quoted)
            return Parameter(name, prefix, subscript, operator, pattern, replacement)
        operand = self._closed("}", start, "a brace", quoted)
        if operand and not operator:  # no form that is known
            return Parameter("")
        return Parameter(name, prefix, subscript, operator, operand)

    def _arithmetic(self, inside: int) -> Parts | None:
        """None where the two parentheses open two subshells."""
        start, self.at = self.at, inside
        parts = self.parts(")", quoted=True, nests="(")
        if self._skip("))"):
            return parts
        self.steps.spend((self.at - start) // 16, self.source.locate(start))
        self.at = start
        return None

    def _closed(
        self, closer: str, opened: int, what: str, quoted: bool = False, nests: str = ""
    ) -> Parts:
        parts = self.parts(closer, quoted, nests)
        if not self._skip(closer):
            raise self._unclosed(what, opened)
        return parts

    def _literal(self, start: int, end: int, quoted: bool) -> Value:
        mode: Mode = "quoted" if quoted else "plain"
        pieces = self.source.slice(start, end)
        return tuple([piece if piece.mode == mode else piece.in_mode(mode) for piece in pieces])

    def _empty(self, offset: int) -> Piece:
        return Piece("", self.source.locate(offset), mode="quoted")

    def _skip(self, text: str) -> bool:
        found = self.text.startswith(text, self.at)
        if found:
            self.at += len(text)
        return found

    def _take(self, pattern: re.Pattern[str]) -> Any:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def _unclosed(self, what: str, offset: int) -> Refusal:
        return Refusal(BAD_SYNTAX, f"{what} is never closed", self.source.locate(offset))
