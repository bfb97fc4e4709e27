"""The language server. Its modules need pygls, and only `moeconf lsp` imports them.

    server                the protocol's handlers
    session               which documents to check and when, and what to publish
    results, actions      one check as diagnostics, and as quick fixes
    glossary, meanings    the flags and keys that a document may have
    cursor, assistance    which of them is being typed, and its hover and completions
    positions             between moeconf's places and the protocol's

The options of a check and the wording of findings belong to the command line, a floor above.
So the server is handed an `Examine`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from moeconf.checking import Checked
from moeconf.diagnostics import Diagnostic


class Verdict(NamedTuple):
    checked: Checked
    findings: Mapping[Diagnostic, str]
    """Those to show, each with its whole text."""
    caveats: Mapping[str, str]
    """What a reader must know before trusting silence, by a short name."""


class Examination(NamedTuple):
    verdicts: Sequence[Verdict] = ()
    """One for each release. None at all for a file that is no Megatron job."""
    may_be_a_part: bool = False
    """Its findings only say that it is no whole job, as is right for a parent or a sourced file."""
    read: Collection[str] = ()
    """The files on which all this rests. A change in one may also turn the file into a job."""


Examine = Callable[[str, Mapping[str, str]], Examination]
"""Checks a path, given the texts of the open documents by their real paths."""
