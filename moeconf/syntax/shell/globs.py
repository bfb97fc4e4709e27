"""File name patterns. Launches are full of words that only look like one, as `[0]*1+[1]*5` does."""

import fnmatch
import os
import re

from moeconf.syntax.shell.files import Files
from moeconf.syntax.shell.patterns import as_glob
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Piece,
    Value,
    causes_of,
    literal,
    location_of,
    searchable,
    text_of,
)

_WILDCARD = re.compile(r"[*?]|\[.*\]", re.S)
_OF_A_SETTING = re.compile(r"[=|(,]|^-|\]\*[\d\0]|^[\[\]*]$")
_OF_A_PATH = re.compile(r"/|\.[A-Za-z]\w*$|\.\*$|^\*$")
_CHANGE_THE_MATCHES = ("failglob", "dotglob", "nocaseglob", "globstar")


def with_files(word: Value, files: Files) -> list[Value]:
    """The arguments that a word becomes once it is matched with files."""
    open_text = "".join([p.text for p in word if p.mode != "quoted" and not p.unknown])
    if not _WILDCARD.search(open_text):
        return [word]
    text, state = searchable(word), files.shell.state
    is_setting = text != "*" and _OF_A_SETTING.search(text) is not None
    try:
        if state.is_on("noglob"):
            return [word]
        if is_setting and not state.is_on("nullglob") and not state.is_on("failglob"):
            return [word]
        if is_setting and state.is_on("nullglob"):
            return []
        if paths := _matches(word, files):
            return [literal(path, location_of(word)) for path in paths]
        if _OF_A_PATH.search(text):  # the cluster may have such files
            raise NotKnown
        return [] if state.is_on("nullglob") else [word]
    except NotKnown:
        causes = causes_of(word) or UNMODELLED
        return [(Piece(text_of(word), location_of(word), causes, "always", among=()),)]


def _matches(word: Value, files: Files) -> list[str]:
    glob, shell = as_glob(word), files.shell
    if any(map(shell.state.is_on, _CHANGE_THE_MATCHES)) or shell.get("GLOBIGNORE"):
        raise NotKnown
    folder, slash, name = glob.rpartition("/")
    if _WILDCARD.search(folder) or files.is_new(name):
        raise NotKnown
    key = files.key(literal(folder + slash or "."))
    if HOLE in key or not files.disk.is_in_project(os.path.join(key, "")):
        if not slash:  # such a word is rarely meant as a pattern
            return []
        raise NotKnown
    names = files.loader.names_in(key)
    shell.spend(1 + len(names) / 100)
    matching = [n for n in fnmatch.filter(names, name) if name[0] == "." or n[0] != "."]
    return [folder + slash + each for each in matching]
