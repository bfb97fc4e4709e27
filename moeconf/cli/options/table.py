"""Every option that a comment or a project file may give too, and how the sources combine.

An option that writes a file or asks the network must not be here.
"""

import argparse
import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from moeconf.cli.options import values
from moeconf.cli.releases import MEGATRON_HELP, megatron_version

Layer = dict[str, Any]
"""What one source gives, by the options' names in `args`."""


class Kind(enum.Enum):
    VALUE = "the last one counts"
    SWITCH = "it takes no value, and --no-NAME turns it off"
    PAIRS = "NAME=VALUE, any number of times; for one NAME the last counts"
    NAMES = "lists with commas, which add up"
    CHOICES = "any number of values, all from the strongest source that has any"


class Option(NamedTuple):
    name: str
    metavar: str
    convert: Callable[[str], Any]
    help: str
    kind: Kind = Kind.VALUE
    is_path: bool = False
    """In a comment or a project file, it is looked for beside that file first."""

    @property
    def dest(self) -> str:
        return self.name.replace("-", "_")


def _switch(name: str, help: str) -> Option:
    return Option(name, "", bool, help, Kind.SWITCH)


CONFIG = (
    Option("set", "KEY=VALUE", values.override, "replace a value; VALUE is YAML", Kind.PAIRS),
    Option(
        "model",
        "MODEL",
        str,
        "the architecture: a config.json, a hub id, or a name of `moeconf models`",
        is_path=True,
    ),
    Option(
        "checkpoint",
        "DIR",
        str,
        "a copy of the small files of the checkpoint that the job loads",
        is_path=True,
    ),
    Option("ignore", "CODE", values.codes, "silence a rule; `moeconf rule` says which", Kind.NAMES),
)
TARGET = (
    Option("gpus", "N", values.gpus, "the GPUs of the whole job"),
    Option("device", "NAME", values.device, "h100, b200, cuda, npu, ..."),
    Option("device-memory", "GIB", values.gib, "if it is not the usual one"),
    Option("host-memory", "GIB", values.gib, "the memory of one node"),
    Option(
        "megatron",
        "VERSION",
        megatron_version,
        f"{MEGATRON_HELP}; validate compares several",
        Kind.CHOICES,
    ),
    Option(
        "version-of", "PACKAGE=VERSION", values.version, "a package's version, or none", Kind.PAIRS
    ),
    Option("var", "NAME=VALUE", values.pair, "an environment variable of the job", Kind.PAIRS),
)
VERDICT = (
    _switch("strict", "fail on warnings too"),
    _switch("require-complete", "fail a partial check"),
)
SEARCH = (
    Option("gpus-per-node", "N", values.positive(int), "on one NVLink domain"),
    Option("node-link", "GB/S", values.positive(float), "a GPU's, one way"),
    Option("network-link", "GB/S", values.positive(float), "a GPU's, one way"),
    Option("keep", "FIELD", values.names, "hold a field at its value in FILE", Kind.NAMES),
)
OPTIONS = {option.name: option for option in (*CONFIG, *TARGET, *VERDICT, *SEARCH)}
SCRIPT_ARGUMENTS = "script_args"

_ACTIONS = {Kind.PAIRS: "append", Kind.NAMES: "extend", Kind.CHOICES: "append"}


def add_options(parser: argparse.ArgumentParser, title: str, options: Iterable[Option]) -> None:
    group = parser.add_argument_group(title)
    for option in options:
        details: dict[str, Any] = {"type": option.convert, "metavar": option.metavar}
        if option.kind is Kind.SWITCH:
            details = {"action": argparse.BooleanOptionalAction}
        elif option.kind is not Kind.VALUE:
            details |= {"action": _ACTIONS[option.kind], "default": []}
        group.add_argument(f"--{option.name}", help=option.help, **details)


def add_value(layer: Layer, option: Option, text: str) -> None:
    """As the command line would take it. Raises `ArgumentTypeError`."""
    value = option.convert(text)
    if option.kind is Kind.VALUE:
        layer[option.dest] = value
    else:
        layer.setdefault(option.dest, []).extend(value if option.kind is Kind.NAMES else [value])
    if layer.get("megatron") and any(map(_is_megatrons, layer.get("version_of", ()))):
        raise argparse.ArgumentTypeError("give --megatron or --version-of megatron-core, not both")


def combined(layers: Iterable[Layer]) -> Layer:
    """A value for every option. The weakest source comes first."""
    result: Layer = {o.dest: [] if o.kind in _ACTIONS else None for o in OPTIONS.values()}
    result[SCRIPT_ARGUMENTS] = []
    for layer in layers:
        _drop_outdated(result, layer)
        for option in OPTIONS.values():
            value = layer.get(option.dest)
            if option.kind in (Kind.PAIRS, Kind.NAMES):
                result[option.dest] = [*result[option.dest], *(value or ())]
            elif value not in (None, []):
                result[option.dest] = value
        result[SCRIPT_ARGUMENTS] = layer.get(SCRIPT_ARGUMENTS) or result[SCRIPT_ARGUMENTS]
    return result


def _drop_outdated(weaker: Layer, layer: Layer) -> None:
    """Two options name the release, and a memory was meant for the device beside it."""
    if layer.get("megatron"):
        weaker["version_of"] = [pair for pair in weaker["version_of"] if not _is_megatrons(pair)]
    if any(map(_is_megatrons, layer.get("version_of") or ())):
        weaker["megatron"] = []
    if weaker["device"] and layer.get("device") not in (None, weaker["device"]):
        weaker["device_memory"] = None


def _is_megatrons(version: tuple[str, str | None]) -> bool:
    return version[0].lower().replace("-", "_") == "megatron_core"
