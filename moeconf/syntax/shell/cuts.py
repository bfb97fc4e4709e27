"""Find where bash ends a command before its author meant it to, or runs two words together."""

import itertools
import re

from moeconf.config.plain import shorten
from moeconf.diagnostics import Diagnostic, Location
from moeconf.rules.files import BAD_SYNTAX
from moeconf.rules.scripts import CUT_SHORT, WORDS_JOINED
from moeconf.syntax.commands import Word
from moeconf.syntax.limits import Refusal
from moeconf.syntax.shell.results import Started
from moeconf.syntax.shell.tokens import Token
from moeconf.syntax.shell.values import Value, searchable, text_of

# No program is named like a flag or a Hydra override.
_ARGUMENT = re.compile(r"\s*(--?[A-Za-z]|[+~]*[\w.@/]+=)")
_COMMENTED_OUT = re.compile(r"\\\n(?:[ \t]*+#[^\n]*+\n)*[ \t]*+#[^\n]*\\\n[ \t]*+\Z")
_SPACES = "[\xa0\u2000-\u200b\u202f\u3000]"
_ODD_SPACE = re.compile(rf"^(?:-[\w-]*+)?({_SPACES})|({_SPACES})$|({_SPACES})(?:--|[+\w.]++=)")
_GLUED = re.compile(r"""[^\s\\='",]\\\n(?=--[A-Za-z]|\+*+\w++\.[\w.]++=)""")


def report_severed(started: Started | None, first: Token, name: Value | None) -> bool:
    """Whether a command is really the rest of the one before, which then gets the finding."""
    gap = first.gap[-2000:]
    if "\n" not in gap or started is None:
        return False
    if not (name and _ARGUMENT.match(searchable(name))) and not _COMMENTED_OUT.search(gap):
        return False
    if not any(found.code == CUT_SHORT.code for found in started.findings):
        words = started.command.words
        blanks = [i for i, word in enumerate(words) if word.text in (" ", "\t", "\xa0", " #")]
        escaped_blank = bool(blanks or (words and words[-1].text.endswith((" ", "\t"))))
        if blanks:
            del words[blanks[-1] :]  # which would only draw a second finding
        lost = shorten((text_of(name) if name else first.text).strip(), 60)
        started.findings.append(_cut(first, f"{lost} and what follows are lost", escaped_blank))
    return True


def _cut(following: Token, effect: str, escaped_blank: bool = False) -> Diagnostic:
    lines = following.gap.split("\n")
    index = next(index for index, line in enumerate(lines) if "#" in line or line[-1:] != "\\")
    if escaped_blank and not index:
        cause, hint = "a space follows the backslash", "Remove all that follows the backslash."
    elif "#" in lines[index]:
        cause = "a comment stands inside a continued command"
        hint = "Move the comment out of the command, or keep the flags in an array."
    elif index:
        cause, hint = "an empty line follows the backslash", "Remove the empty line."
    else:
        cause, hint = "a backslash is missing", "End this line with a space and a backslash."
    at = following.location
    column = len(lines[index]) - len(lines[index].lstrip()) + 1 if index else 1
    at = at and Location(at.path, max(1, at.line - len(lines) + 1 + index), column)
    return CUT_SHORT.diagnostic(f"{cause}, so bash ends the command here: {effect}", (), hint, at)


def refuse_escaped_blank(tokens: list[Token]) -> None:
    for token, following in itertools.pairwise(tokens):
        if token.text == "\\ " and following.kind == "\n":
            message = "a space follows the backslash, so a shell ends the command at this line"
            raise Refusal(BAD_SYNTAX, message, token.location, "Remove the space.")


def faults_in(written: list[Token], after_assignments: Token | None) -> list[Diagnostic]:
    findings = []
    if after_assignments and _COMMENTED_OUT.search(after_assignments.gap[-2000:]):
        findings.append(_cut(after_assignments, "the variables before it are not passed on"))
    for token in written:
        if _GLUED.search(token.text) and not {*token.text} & {*"'\""}:
            word = shorten(token.text.replace("\\\n", ""), 80)
            message = f"no space stands before the backslash, so bash passes {word} as one word"
            findings.append(WORDS_JOINED.diagnostic(message, (), None, token.location))
    return findings


def odd_spaces(words: list[Word]) -> list[Diagnostic]:
    """A no-break space, as text from a web page has, beside a flag or at the edge of a word."""
    for word in words:
        if match := _ODD_SPACE.search(word.text):
            space = f"U+{ord(match[1] or match[2] or match[3]):04X}"
            shown = re.sub(_SPACES, f"<{space}>", shorten(word.text, 80))
            message = f"a no-break or other special space makes one word of {shown}"
            return [WORDS_JOINED.diagnostic(message, (), None, word.location)]
    return []
