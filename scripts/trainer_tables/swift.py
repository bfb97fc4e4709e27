"""ms-swift's options, from the parser that it builds for each subcommand of `megatron`.

    python -m scripts.trainer_tables swift PATH    # the table; needs torch and transformers
    python -m scripts.trainer_tables.swift PATH    # the recording that the tests compare it with

mcore-bridge must be on PYTHONPATH; its unzipped wheel is enough.

The section "shared" has the options that all subcommands have, as `megatron sft` declares them.
A subcommand's own section has those that it adds or declares otherwise. "subcommands" names the
dataclass of each. An option stands once, without its dashes and with underscores.
"mcore_bridge" has the defaults that mcore-bridge's config gives to Megatron's fields.
"""

import argparse
import dataclasses
import importlib
import sys
import typing
from pathlib import Path
from typing import Any
from unittest import mock

from moeconf.readers.values import FIELDS
from moeconf.trainers.common.tables import Sections
from moeconf.trainers.swift.table import OPTIONS
from scripts.trainer_tables import parsers
from scripts.trainer_tables.stand_ins import importing_from

# Of each subcommand's dataclasses, the first is that of ms-swift 4 and the last that of 3.
_DATACLASSES = {
    "sft": ["MegatronSftArguments", "MegatronTrainArguments"],
    "pt": ["MegatronPretrainArguments", "MegatronTrainArguments"],
    "rlhf": ["MegatronRLHFArguments"],
    "export": ["MegatronExportArguments"],
}
_ABSENT = ["swift", "megatron", "mcore_bridge", "modelscope", "datasets", "peft", "json_repair"]
_PRESENT = [
    "swift.utils.utils",
    "swift.megatron.arguments",
    "swift.arguments.base_args",
    "swift.ray_utils.arguments",
    "swift.ray.arguments",
    "swift.megatron.argument",
    "swift.llm.argument.base_args",
    "mcore_bridge.config.model_config",
]


def extract(path: Path) -> Sections:
    found = real_parsers(path)
    rows = {stage: _rows(parser) for stage, parser in found.items()}
    everywhere = set.intersection(*map(set, rows.values()))
    shared = {name: row for name, row in rows["sft"].items() if name in everywhere}
    classes = {stage: parser.dataclass_types[0].__name__ for stage, parser in found.items()}
    sections = {"subcommands": classes, "shared": shared}
    for stage, options in rows.items():
        if own := {name: row for name, row in options.items() if row != shared.get(name)}:
            sections[stage] = own
    return sections | {"mcore_bridge": _bridge_defaults(path)}


def _bridge_defaults(path: Path) -> dict[str, Any]:
    with importing_from(path, _ABSENT, _PRESENT):
        config = importlib.import_module("mcore_bridge.config.model_config").ModelConfig
    return {
        field.name: parsers.plain(field.default)
        for field in sorted(dataclasses.fields(config), key=lambda field: field.name)
        if field.name in FIELDS and field.default is not dataclasses.MISSING
    }


def _rows(parser: argparse.ArgumentParser) -> dict[str, Any]:
    rows = {
        spelling.lstrip("-").replace("-", "_"): row
        for spelling, row in parsers.rows_of(parser).items()
    }
    return dict(sorted(rows.items()))


def real_parsers(path: Path) -> dict[str, Any]:
    """The parser of each subcommand that this release has."""
    importlib.import_module("transformers.trainer_utils")  # before it could find a stand-in
    with importing_from(path, _ABSENT, _PRESENT):
        arguments = _import_arguments(path)
        found = {}
        for stage, names in _DATACLASSES.items():
            if (path / "swift" / "cli" / "_megatron" / f"{stage}.py").exists():
                name = next(name for name in names if hasattr(arguments, name))
                found[stage] = _parser_for(getattr(arguments, name))
        return found


def _import_arguments(path: Path) -> Any:
    importlib.import_module("megatron.core").__version__ = "0.18.0"
    if not (path / "swift" / "arguments").is_dir():  # ms-swift 3
        _export("swift.llm.argument.base_args", to="swift.llm")
        return importlib.import_module("swift.megatron.argument")
    ray = "ray_utils" if (path / "swift" / "ray_utils").is_dir() else "ray"
    _export(f"swift.{ray}.arguments", to=f"swift.{ray}")
    _export("swift.arguments.base_args", to="swift.arguments")
    return importlib.import_module("swift.megatron.arguments")


def _export(module: str, to: str) -> None:
    """Put a module's real dataclasses into the stand-in for the package that exports them."""
    for name, value in vars(importlib.import_module(module)).items():
        if name.endswith("Arguments"):
            setattr(sys.modules[to], name, value)


def _parser_for(dataclass: type) -> Any:
    """ms-swift builds its parser and runs it in one function, so catch it as it is run."""
    utils = importlib.import_module("swift.utils.utils")
    parser_class = utils.HfArgumentParser
    with (
        mock.patch("transformers.hf_argparser.get_type_hints", _type_hints),
        mock.patch.object(parser_class, "parse_args_into_dataclasses", autospec=True) as run,
    ):
        run.return_value = (None, [])
        utils.parse_args(dataclass, [])
    return run.call_args.args[0]


def _type_hints(dataclass: type) -> dict[str, Any]:
    """transformers can read a union of text and a list only if the list comes first.

    Python reuses the first of two equal unions that it meets, so in a real run the order comes from
    a module that has a stand-in here.
    """
    list_first = typing.Union[typing.List[str], str, None]  # noqa: UP006, UP007
    hints = typing.get_type_hints(dataclass)
    return {name: list_first if hint == list_first else hint for name, hint in hints.items()}


def record(path: Path) -> None:
    records = []
    for stage, parser in real_parsers(path).items():
        parses = parsers.random_parses(parser, OPTIONS.__contains__, count=30)
        records += [{"subcommand": stage} | parse for parse in parses]
    records.append({"mcore_bridge": _bridge_defaults(path)})
    parsers.write_recording("swift.jsonl", records)


if __name__ == "__main__":
    command = argparse.ArgumentParser(description="Record what ms-swift's parser makes of words.")
    command.add_argument("path", type=Path, help="a checkout, or an unzipped wheel")
    record(command.parse_args().path.resolve())
