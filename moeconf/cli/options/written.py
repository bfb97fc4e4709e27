"""What the options of comments and of project files have in common."""

import argparse
import os
from collections.abc import Collection

from moeconf.cli.options.table import OPTIONS, Layer, Option, add_value
from moeconf.config.plain import show
from moeconf.config.suggestions import suggest
from moeconf.diagnostics import Location
from moeconf.rules.files import BAD_OPTION
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import STANDARD_INPUT

_ONLY_TYPED = ("fix", "diff", "write", "download", "format", "quiet", "verbose", "skip-unrelated")


def option_named(name: str, at: Location, others: Collection[str] = ()) -> Option:
    """`others` are the further names that may stand there."""
    if name in OPTIONS:
        return OPTIONS[name]
    if name in _ONLY_TYPED:
        hint = "A file cannot make moeconf write or download anything, or choose its output."
        raise Refusal(BAD_OPTION, f"--{name} can be given only on the command line", at, hint)
    meant = suggest(name, [*OPTIONS, *others])
    hint = f"Did you mean {meant}?" if meant else f"The options are {', '.join(OPTIONS)}."
    raise Refusal(BAD_OPTION, f"{show(name)} is no option of moeconf's", at, hint)


def take(layer: Layer, option: Option, text: str, at: Location) -> None:
    try:
        if option.is_path and text in ("", STANDARD_INPUT):
            raise argparse.ArgumentTypeError(f"{text!r} is no path or name")
        add_value(layer, option, beside(at.path, text) if option.is_path else text)
    except argparse.ArgumentTypeError as error:
        raise Refusal(BAD_OPTION, f"{option.name}: {error}", at) from None


def beside(file: str, path: str) -> str:
    """`path` as seen from the folder of `file`. If nothing is there, it may be a name."""
    path = os.path.expanduser(path)
    joined = os.path.join(os.path.dirname(file), path)
    return joined if os.path.exists(joined) else path
