"""The arguments of every command that takes a FILE, and the check that they describe."""

import argparse
import contextlib
import dataclasses
import importlib.util
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from moeconf.checking import Checked, check, refused
from moeconf.cli.options import for_file
from moeconf.cli.options.table import CONFIG, TARGET, add_options
from moeconf.cli.output import print_findings
from moeconf.environment import Environment
from moeconf.readers.reading import ListedVariables
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader

FILE_HELP = "a config in any readable format; - is standard input"


def add_file_options(parser: argparse.ArgumentParser) -> None:
    """Add FILE, as `args.file`, and its options. `main` adds those of its comments and project."""
    parser.add_argument("file", metavar="FILE", help=FILE_HELP)
    add_check_options(parser)


def add_check_options(parser: argparse.ArgumentParser) -> None:
    """A command with several files passes each through `for_file` itself."""
    parser.epilog = (
        "Arguments for a shell script go last, after --. Options also come from a "
        "`# moeconf:` comment in the file, and from moeconf.toml."
    )
    add_options(parser, "the config", CONFIG)
    add_options(parser, "the target", TARGET)
    parser.add_argument(
        "--download", action="store_true", help="fetch a hub id's config.json, and nothing else"
    )


def for_one_release(args: argparse.Namespace, path: str) -> argparse.Namespace:
    """`for_file`, for a command that compares no releases. Of a file's own, it takes the first."""
    if len(set(args.megatron)) > 1:
        args.parser.error("only `moeconf validate` takes --megatron more than once")
    own = for_file(args, path)
    own.megatron = own.megatron[:1]
    return own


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
    return environments(args)[0]


def check_file(
    args: argparse.Namespace,
    path: str | None = None,
    *,
    env: Environment | None = None,
    ignore: Iterable[str] = (),
) -> Checked:
    """Check `path`, or else `args.file`, with the `args` that `for_file` gave for it.

    `env` replaces the options, and `ignore` adds to them.
    """
    return check(
        args.file if path is None else path,
        env=env or environment(args),
        overrides=dict(args.set),
        model=args.model,
        ignore=frozenset([*args.ignore, *ignore]),
        script_args=args.script_args,
        loader=_loader(args),
        models=args.models,
        checkpoint=args.checkpoint,
    )


def _loader(args: argparse.Namespace) -> Loader:
    download = getattr(args, "download", False)
    if download and importlib.util.find_spec("huggingface_hub") is None:
        args.parser.error("--download needs the extra `hub`: pip install huggingface_hub")
    return Loader(args.texts, download=download, logs=args.logs)


def unchecked(path: str, refusal: Refusal, texts: Mapping[str, str] = {}) -> Checked:
    """The result for a file that was refused before its check, as for a bad option."""
    loader = Loader(texts)
    if location := refusal.diagnostic.location:
        with contextlib.suppress(Refusal):
            loader.read(location.path)
    return refused(path, refusal, Environment(), loader.sources)


def config_or_findings(checked: Checked) -> Any:
    """Print the findings to standard error. Return the config, or None if there is none."""
    checked = checked.complete()
    print_findings(checked, sys.stderr)
    return checked.report.config
