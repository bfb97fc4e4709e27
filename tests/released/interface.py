"""Describe the importable moeconf as its users see it, through public interfaces alone."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from pathlib import Path

import moeconf
from moeconf.cli import main

HERE = Path(__file__).parent
PACKAGES = ("moeconf", "moeconf_kernels", "moeconf_kernels.layer")
CONFIG_CLASSES = ("ModelParallelConfig", "TransformerConfig", "MLATransformerConfig", "MoEConfig")
COMMANDS = ("validate", "resolve", "explain", "plan", "rule", "schema", "run")
# Between them, these print every key of every JSON output. File names are relative to HERE.
JSON_COMMANDS = (
    "validate model.yaml --format json --set moe_token_dispatcher_type=altoall",
    "validate model.yaml --format json --set expert_model_parallel_size=3",
    "validate model.yaml --format json --megatron 0.18 --megatron 0.21",
    "validate model.yaml unrelated.yaml --format json --skip-unrelated",
    "resolve model.yaml --format json",
    "resolve model.yaml --format json --set num_moe_experts=null",
    "resolve model.yaml --format json --set multi_latent_attention=true",
    "explain model.yaml --format json",
    "explain model.yaml --format json --gpus 8 --device h100 --set mtp_num_layers=1",
    "explain model.yaml --format json --set multi_latent_attention=true",
    "explain model.yaml --format json --set vocab_size=null --set global_batch_size=null",
    "explain model.yaml --format json --set num_moe_experts=null",
    "explain model.yaml --format json --set is_hybrid_model=true",
    "explain model.yaml --format json --gpus 8 --device h100 --set expert_model_parallel_size=2",
    "explain model.yaml --format json --gpus 8 --device h100 --device-memory 1",
    "plan model.yaml --format json --gpus 8 --device h100 --top 1",
)
# The keys of these are results, which a corrected rule or a better plan may change.
KEYED_BY_RESULTS = ("unchecked", "missing", "fix", "overrides", "rejected", "values")


def run(*words):
    """The exit status and standard output of `moeconf WORDS`."""
    printed = io.StringIO()
    with (
        contextlib.chdir(HERE),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
    return status, printed.getvalue()


def find(path):
    """The object at a path such as `moeconf:Report.errors`."""
    package, _, names = path.partition(":")
    found = importlib.import_module(package)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def arguments(function):
    """Each parameter as [name, kind], followed by its default if it has one."""
    return [
        [name, parameter.kind.name.lower()]
        + ([] if parameter.default is parameter.empty else [repr(parameter.default)])
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def field_defaults(cls):
    def default(field):
        made = field.default_factory is not dataclasses.MISSING
        value = field.default_factory() if made else field.default
        return "required" if value is dataclasses.MISSING else repr(value)

    return {field.name: default(field) for field in dataclasses.fields(cls)}


def flags(command):
    """The usage line's flags: `--strict`, `--gpus VALUE`, and `--format json` for each choice."""
    usage = run(*command.split(), "--help")[1].partition("\n\n")[0]
    found = []
    for flag, value in re.findall(r"(?<![\w-])(--?[a-z][\w-]*)\s*([\w{][^\s\]]*)?", usage):
        values = value.strip("{}").split(",") if value.startswith("{") else [value and "VALUE"]
        found += [f"{flag} {value}".strip() for value in values]
    return found


def json_keys(command):
    """The path of every key that a command prints, such as `files[].diagnostics[].code`."""

    def paths(value, path):
        if isinstance(value, list):
            for item in value:
                yield from paths(item, f"{path}[]")
        elif isinstance(value, dict) and path.rpartition(".")[2] not in KEYED_BY_RESULTS:
            for key, item in value.items():
                yield f"{path}.{key}".lstrip(".")
                yield from paths(item, f"{path}.{key}")

    return sorted(set(paths(json.loads(run(*command.split())[1]), "")))


def rule_names():
    """The name of each rule, by its code."""
    return {words[0]: words[3] for words in map(str.split, run("rule")[1].splitlines())}


def schema_codes():
    messages = (part.get("then", {}).get("errorMessage") for part in moeconf.json_schema()["allOf"])
    return sorted({message.partition(":")[0] for message in messages if message})
