"""From the text of an option to its value. Each function raises `ArgumentTypeError`."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

from moeconf.config.suggestions import misspelt_package
from moeconf.devices import find_device
from moeconf.environment import parse_version
from moeconf.syntax.limits import Refusal
from moeconf.syntax.parsing import parse_document
from moeconf.syntax.source import Source


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), value


def override(text: str) -> tuple[str, Any]:
    key, value = pair(text)
    try:
        return key, parse_document(Source("--set", value)).root
    except Refusal:  # `[0]*3+[1]*58` is no YAML, but is a value; the type check has the last word
        return key, value


def names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def codes(text: str) -> list[str]:
    return names(text.upper())


def gpus(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text) and int(text)):
        raise ArgumentTypeError(f"{text!r} is no number of GPUs")
    return int(text)


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def amount(text: str) -> float:
        try:
            if 0 < kind(text) < 10**6:
                return kind(text)
        except ValueError:
            pass
        whole = " whole" if kind is int else ""
        raise ArgumentTypeError(f"{text!r} is no positive{whole} number below a million")

    return amount


def gib(text: str) -> float:
    if not ((size := re.fullmatch(r"(?i)(\d{1,5}(\.\d+)?) ?(gi?b?)?", text)) and float(size[1])):
        raise ArgumentTypeError(f"{text!r} is no size in GiB")
    return float(size[1])


def device(name: str) -> str:
    try:
        find_device(name)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return name


def version(text: str) -> tuple[str, str | None]:
    package, number = pair(text)
    if meant := misspelt_package(package):
        raise ArgumentTypeError(f"no rule asks about {package!r}; did you mean {meant}?")
    if number.lower() == "none":
        return package, None
    try:
        parse_version(number)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return package, number
