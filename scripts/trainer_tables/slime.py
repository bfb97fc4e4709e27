"""slime's flags, from the three parsers that read its command line.

    python -m scripts.trainer_tables slime PATH --version COMMIT    # the table; needs torch
    python -m scripts.trainer_tables.slime PATH    # the recording that the tests compare it with

slime extends the parsers of Megatron, SGLang and SGLang's router, so those three must be on
PYTHONPATH, at the versions and with the patches that slime's docker/Dockerfile names. Their
sources are enough, as a checkout or an unzipped wheel. That Megatron also imports six.

The sections are:

    built_with          the versions of those three
    flags               the flags that slime adds
    sglang_flags        --sglang-*, --router-* and the others of its parser for the roll-out engines
    megatron_flags      flags of its Megatron that moeconf's table of that release lacks
    megatron_lacks      flags in that table that its Megatron lacks
    megatron_defaults   the defaults that slime changes in Megatron's parser, by destination
    after_parsing       what it then sets on a command line that has only the required flags
"""

import argparse
import copy
import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from moeconf.flags.table import FlagTable
from moeconf.trainers.common.tables import Sections
from moeconf.trainers.slime.table import READ
from scripts.generate_flag_table import real_parser
from scripts.trainer_tables import parsers
from scripts.trainer_tables.stand_ins import importing_from

_ABSENT = ["slime", "sglang", "sglang_router", "setproctitle"]
_PRESENT = [
    "slime.utils.arguments",
    "slime.backends.sglang_utils.arguments",
    "slime.backends.megatron_utils.arguments",
    "sglang.srt.server_args",
    "sglang.srt.arg_groups.arg_utils",
    "sglang.srt.arg_groups.argparse_actions",
    "sglang.srt.model_executor.cuda_graph_config",
    "sglang.jit_kernel.kv_canary.consts",
    "sglang_router.launch_router",
    "sglang_router.router_args",
]
_CHOICES_OF_STAND_INS = [
    "--sglang-reasoning-parser",
    "--sglang-tool-call-parser",
    "--sglang-lora-target-modules",
    "--router-tool-call-parser",
]
"""The modules that list their choices are not imported, so the table leaves those open."""
_REQUIRED = ["--rollout-batch-size", "1"]


class Parsers(NamedTuple):
    megatron: argparse.ArgumentParser
    """Without slime."""
    training: argparse.ArgumentParser
    mode: argparse.ArgumentParser
    sglang: argparse.ArgumentParser
    after_parsing: Callable[[argparse.Namespace], argparse.Namespace]


def extract(path: Path) -> Sections:
    found = real_parsers(path)
    version = importlib.import_module("megatron.core").__version__
    released = FlagTable(version).flags
    of_megatron = parsers.rows_of(found.megatron)
    flags = _without(parsers.rows_of(found.training, _REQUIRED), of_megatron)

    sglang_flags = parsers.rows_of(found.sglang)
    for name in _CHOICES_OF_STAND_INS:
        del sglang_flags[name]["choices"]

    parsed = found.training.parse_args(_REQUIRED)
    return {
        "built_with": {
            "megatron-core": version,
            "sglang": importlib.metadata.version("sglang"),
            "sglang-router": importlib.metadata.version("sglang-router"),
        },
        "flags": flags | parsers.rows_of(found.mode),
        "sglang_flags": sglang_flags,
        "megatron_flags": _without(of_megatron, released),
        "megatron_lacks": dict.fromkeys(sorted(released.keys() - of_megatron.keys()), True),
        "megatron_defaults": _changed(found.megatron.parse_args([]), parsed),
        "after_parsing": _set_after_parsing(found),
    }


def _without(rows: dict[str, Any], flags: Container[str]) -> dict[str, Any]:
    return {flag: row for flag, row in rows.items() if flag not in flags}


def _set_after_parsing(found: Parsers) -> dict[str, Any]:
    parsed = found.training.parse_args(_REQUIRED)
    return _changed(parsed, found.after_parsing(copy.copy(parsed)))


def _changed(before: argparse.Namespace, after: argparse.Namespace) -> dict[str, Any]:
    """The new values of those destinations of `before` that differ in `after`."""
    return {
        dest: parsers.plain(getattr(after, dest))
        for dest, value in sorted(vars(before).items())
        if getattr(after, dest) != value
    }


def real_parsers(path: Path) -> Parsers:
    megatron = real_parser()
    with importing_from(path, _ABSENT, _PRESENT):
        common = importlib.import_module("sglang.srt.utils.common")
        vars(common).update(SUPPORTED_LORA_TARGET_MODULES=[], LORA_TARGET_ALL_MODULES="")
        arguments = importlib.import_module("slime.utils.arguments")
        backend = importlib.import_module("slime.backends.megatron_utils.arguments")
        return Parsers(
            megatron,
            training=arguments.get_slime_extra_args_provider()(real_parser()),
            mode=_last_parser_of(arguments._pre_parse_mode),
            sglang=_last_parser_of(arguments.sglang_parse_args),
            after_parsing=backend.set_default_megatron_args,
        )


def _last_parser_of(function: Callable[[], Any]) -> Any:
    """slime builds these parsers and runs them in one function, so catch them as they are run."""
    run = argparse.ArgumentParser.parse_known_args
    with (
        mock.patch.object(sys, "argv", ["train.py"]),
        mock.patch.object(argparse.ArgumentParser, run.__name__, autospec=True) as spy,
    ):
        spy.side_effect = run
        function()
    return spy.call_args.args[0]


def record(path: Path) -> None:
    found = real_parsers(path)
    read = set(READ.values())
    parses = parsers.random_parses(found.training, read.__contains__, count=60, start=_REQUIRED)
    for parser in (found.mode, found.sglang):
        parses[0]["values"] |= parsers.plain(vars(parser.parse_args([])))
    parses[0]["after_parsing"] = _set_after_parsing(found)
    parsers.write_recording("slime.jsonl", parses)


if __name__ == "__main__":
    command = argparse.ArgumentParser(description="Record what slime's parsers make of words.")
    command.add_argument("path", type=Path, help="a checkout")
    record(command.parse_args().path.resolve())
