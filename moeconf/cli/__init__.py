"""The `moeconf` command. Each subcommand is a module here with `configure` and `run`."""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

import moeconf

COMMANDS = (
    "validate",
    "resolve",
    "explain",
    "plan",
    "diff",
    "models",
    "rule",
    "schema",
    "lsp",
    "run",
)
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
_TAKE_A_PATH = ("--model",)


def build_parser(commands: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moeconf", description=moeconf.__doc__)
    parser.add_argument("--version", action="version", version=f"moeconf {moeconf.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands:
        module = importlib.import_module(f"moeconf.cli.{name}")
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(
            name, help=description.partition("\n")[0], description=description, allow_abbrev=False
        )
        module.configure(subparser)
        subparser.set_defaults(command=module.run, parser=subparser)
    return parser


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our own words, and a script's. With no script before it, `--` only ends the options."""
    if "--" not in words:
        return words, []
    end = words.index("--")
    is_value = [False, *(word in _TAKE_A_PATH for word in words)]
    has_file = any(
        (word == "-" or os.path.exists(word)) and not is_value[index]
        for index, word in enumerate(words[1:end], start=1)
    )
    return (words[:end], words[end + 1 :]) if has_file else (words, [])


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Exit 0 for a valid config, 1 for an invalid one, 2 for wrong usage."""
    words = list(sys.argv[1:] if argv is None else argv)
    # If the process is ours, spare the collector all the declarations. Not under `run`, since
    # Triton reports whatever is left of it at exit as a leak.
    if argv is None and words[:1] != ["run"]:
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    # Importing the one command that is asked for keeps start-up short.
    asked_for = [word for word in words[:1] if word in COMMANDS]
    parser = build_parser(asked_for or COMMANDS)
    own, script_args = _split(words)
    args, rest = parser.parse_known_args(own, argparse.Namespace(script_args=script_args))
    # argparse takes a list of files only in one piece, but people put options between them.
    if hasattr(args, "files") and not any(word.startswith("-") for word in rest):
        args.files += rest
    elif rest:
        args.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if sys.stdout is None:
        args.parser.error("standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(args)
        sys.stdout.flush()
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # the reader, such as `head`, has seen enough
            print(f"moeconf: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        if getattr(args, "fix", False) or getattr(args, "write", False):
            whole = "every file is whole: as it was, or with all of its edits"
            print(f"moeconf: interrupted; {whole}", file=sys.stderr)
        return 130
    return status


def _run(args: argparse.Namespace) -> int:
    """A command's FILE brings options of its own."""
    if not hasattr(args, "model"):  # it checks no file
        return int(args.command(args))
    from moeconf.cli.files import for_one_release, unchecked
    from moeconf.cli.options.upwards import BadProject
    from moeconf.cli.output import print_findings
    from moeconf.syntax.limits import Refusal

    try:
        if hasattr(args, "file"):
            args = for_one_release(args, args.file)
        return int(args.command(args))
    except Refusal as refusal:
        print_findings(unchecked("moeconf", refusal), sys.stderr)
        return 2 if isinstance(refusal, BadProject) else 1
