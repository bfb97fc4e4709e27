"""The options of every command that takes a FILE, and the check that they describe."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from moeconf.checking import Checked, check
from moeconf.cli.output import print_findings
from moeconf.cli.releases import MEGATRON_HELP, megatron_version
from moeconf.config.suggestions import misspelt_package
from moeconf.devices import find_device
from moeconf.environment import Environment, parse_version
from moeconf.readers.reading import ListedVariables
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader
from moeconf.syntax.parsing import parse_document
from moeconf.syntax.source import Source

FILE_HELP = "a config in any readable format; - is standard input"


def add_file_options(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """Add FILE, as `args.file` or as the list `args.files`, and the options that go with it."""
    if several:
        parser.add_argument("files", metavar="FILE", nargs="+", help=FILE_HELP)
    else:
        parser.add_argument("file", metavar="FILE", help=FILE_HELP)

    parser.epilog = "Arguments for a shell script go last, after --."

    def repeatable(
        flag: str, metavar: str, convert: Any, help: str, action: str = "append"
    ) -> None:
        group.add_argument(
            flag, metavar=metavar, type=convert, action=action, default=[], help=help
        )

    group = parser.add_argument_group("the config")
    repeatable("--set", "KEY=VALUE", _override, "replace a value of the file; VALUE is YAML")
    group.add_argument(
        "--model", help="the architecture: a config.json, a hub id, or a name of `moeconf models`"
    )
    group.add_argument(
        "--download", action="store_true", help="fetch a hub id's config.json, and nothing else"
    )
    repeatable("--ignore", "CODE", _codes, "silence a rule; `moeconf rule` says which", "extend")
    group = parser.add_argument_group("the target")
    group.add_argument("--gpus", metavar="N", type=_gpus, help="the GPUs of the whole job")
    group.add_argument("--device", metavar="NAME", type=_device, help="h100, b200, cuda, npu, ...")
    group.add_argument(
        "--device-memory", metavar="GIB", type=_gib, help="if it is not the usual one"
    )
    group.add_argument("--host-memory", metavar="GIB", type=_gib, help="the memory of one node")
    again = "; give it again to compare releases" if several else ""
    repeatable("--megatron", "VERSION", megatron_version, f"{MEGATRON_HELP}{again}")
    repeatable("--version-of", "PACKAGE=VERSION", _version, "a package's version, or none")
    repeatable("--var", "NAME=VALUE", _pair, "an environment variable, also for ${NAME}")


def environments(args: argparse.Namespace) -> list[Environment]:
    """The target, once for each release that is named."""
    variables = ListedVariables(args.var) if args.var else None
    versions = dict(args.version_of)
    env = Environment(args.gpus, args.device, versions or None, variables, args.device_memory)
    env = dataclasses.replace(env, host_memory=args.host_memory)
    if not args.megatron:
        return [env]
    if env.megatron:
        args.parser.error("give --megatron or --version-of megatron-core, not both")
    return [
        dataclasses.replace(env, versions={"megatron-core": version} | versions)
        for version in dict.fromkeys(args.megatron)
    ]


def environment(args: argparse.Namespace) -> Environment:
    env, *others = environments(args)
    if others:
        args.parser.error("only `moeconf validate` takes --megatron more than once")
    return env


def check_file(
    args: argparse.Namespace,
    path: str | None = None,
    *,
    env: Environment | None = None,
    ignore: Iterable[str] = (),
) -> Checked:
    """Check `path`, or else `args.file`. `env` replaces the options; `ignore` adds to them."""
    return check(
        args.file if path is None else path,
        env=env or environment(args),
        overrides=dict(args.set),
        model=args.model,
        ignore=frozenset([*args.ignore, *ignore]),
        script_args=args.script_args,
        loader=_loader(args),
    )


def _loader(args: argparse.Namespace) -> Loader:
    if args.download:
        from importlib.util import find_spec

        if find_spec("huggingface_hub") is None:
            args.parser.error("--download needs huggingface_hub: pip install 'moeconf[hub]'")
    return Loader(download=args.download)


def config_or_findings(checked: Checked) -> Any:
    """Print the findings to standard error. Return the config, or None if there is none."""
    checked = checked.complete()
    print_findings(checked, sys.stderr)
    return checked.report.config


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), value


def _override(text: str) -> tuple[str, Any]:
    key, value = _pair(text)
    try:
        return key, parse_document(Source("--set", value)).root
    except Refusal:  # `[0]*3+[1]*58` is no YAML, but is a value; the type check has the last word
        return key, value


def _codes(text: str) -> list[str]:
    return text.replace(",", " ").upper().split()


def _gpus(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 10**9):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of GPUs")
    return int(text)


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def amount(text: str) -> float:
        if not 0 < kind(text) < 10**6:
            raise ValueError(text)
        return kind(text)

    return amount


def _gib(text: str) -> float:
    if not ((size := re.fullmatch(r"(?i)(\d{1,5}(\.\d+)?) ?(gi?b?)?", text)) and float(size[1])):
        raise argparse.ArgumentTypeError(f"{text!r} is no size in GiB")
    return float(size[1])


def _device(name: str) -> str:
    try:
        find_device(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def _version(text: str) -> tuple[str, str | None]:
    package, version = _pair(text)
    if meant := misspelt_package(package):
        raise argparse.ArgumentTypeError(f"no rule asks about {package!r}; did you mean {meant}?")
    if version.lower() == "none":
        return package, None
    try:
        parse_version(version)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return package, version
