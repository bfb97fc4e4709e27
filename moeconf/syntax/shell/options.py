"""`set` and `shopt`. After an option that is not followed, every expansion is unknown."""

import re

from moeconf.syntax.shell.expansion import UNMODELLED_OPTION, Expander
from moeconf.syntax.shell.state import State
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    Status,
    Value,
    causes_of,
    searchable,
    unknown_words,
)

_LETTERS = {
    "a": "allexport",
    "C": "noclobber",
    "e": "errexit",
    "f": "noglob",
    "u": "nounset",
    "B": "braceexpand",
    "x": "xtrace",
    "v": "verbose",
    "E": "errtrace",
    "T": "functrace",
    "b": "notify",
    "h": "hashall",
    "H": "histexpand",
    "m": "monitor",
    "p": "privileged",
}
_FOLLOWED = {
    *("allexport", "noclobber", "errexit", "noglob", "nounset", "pipefail"),
    *("nullglob", "failglob", "dotglob", "nocaseglob", "globstar", "nocasematch"),
    *("lastpipe", "inherit_errexit", "expand_aliases", "xpg_echo"),
}
_HARMLESS = {
    *("xtrace", "verbose", "errtrace", "functrace", "notify", "hashall", "histexpand"),
    *("monitor", "privileged", "history", "emacs", "vi", "ignoreeof", "nolog", "extglob"),
    *("histappend", "checkwinsize", "cmdhist", "huponexit", "checkhash", "progcomp"),
}
_ON_BY_DEFAULT = ("braceexpand", "sourcepath", "extquote", "globasciiranges")


def switch(state: State, option: str, is_on: bool) -> None:
    if option in _FOLLOWED:
        state.options = {**state.options, option: is_on}
    elif option not in _HARMLESS and is_on != (option in _ON_BY_DEFAULT):
        state.options = {**state.options, UNMODELLED_OPTION: True}


def _lose_options(state: State) -> None:
    """As after `set $OPTIONS`. Those that scripts switch back and forth may be either way."""
    state.options = {**state.options, **dict.fromkeys(("errexit", "pipefail"), UNMODELLED)}


def take_options(state: State, words: list[Value], own: str = "") -> tuple[str, list[Value]]:
    """Follow the options of `set` or of a new shell. Return those in `own`, and the other words."""
    words, found = list(words), ""
    while words and re.fullmatch(r"[-+][\w\0]+|--\w[\w-]*", text := searchable(words[0])):
        del words[0]
        is_on = text[0] == "-"
        for letter in "" if text.startswith("--") else text[1:]:
            if letter in own:
                found += letter
            elif letter == HOLE:
                _lose_options(state)
            elif letter not in "oO":
                switch(state, _LETTERS.get(letter, letter), is_on)
            elif words:
                switch(state, searchable(words.pop(0)), is_on)
    return found, words


def set_command(shell: Expander, words: list[Value]) -> Status:
    if list(map(searchable, words)) in ([], ["-o"], ["+o"]):
        shell.streams.write_unknown()
        return 0
    _, rest = take_options(shell.state, words)
    first = searchable(rest[0]) if rest else None
    if first == "--" or (first == "-" and rest[1:]):
        shell.state.arguments = tuple(rest[1:])
    elif first and first.startswith(HOLE):  # it may be an option or an argument
        _lose_options(shell.state)
        shell.state.arguments = (unknown_words("$@", shell.location, causes_of(*rest)),)
    elif rest and first != "-":
        shell.state.arguments = tuple(rest)
    return 0


def shopt(shell: Expander, words: list[Value]) -> Status:
    texts = list(map(searchable, words))
    letters = "".join(text for text in texts if text.startswith("-"))
    if "s" not in letters and "u" not in letters:
        shell.streams.write_unknown()
        return UNMODELLED
    for name in texts:
        if not name.startswith("-"):
            switch(shell.state, name, is_on="s" in letters)
    return 0
