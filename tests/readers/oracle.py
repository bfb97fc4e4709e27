"""Megatron's own verdict on a command line, with its probes describing a chosen target."""

import contextlib
import copy
import dataclasses
import enum
import functools
import importlib
import io
import logging
import os
import traceback
import types
import warnings
from unittest import mock

from packaging.version import Version

from moeconf import Environment
from moeconf.config.plain import plain
from moeconf.devices import find_device
from moeconf.environment import parse_version
from moeconf.readers.values import FIELDS

TARGET = Environment(
    gpus=8,
    device="h100",
    versions={"transformer_engine": "2.19.0", "torch": "2.11.0", "flashinfer": "0.6.4"},
    variables={"CUDA_DEVICE_MAX_CONNECTIONS": "1", "NVTE_CPU_OFFLOAD_V1": "1"},
)
_PERMUTATIONS = [
    "permute",
    "permute_with_probs",
    "unpermute",
    "sort_chunks_by_index",
    "sort_chunks_by_index_with_probs",
]


@functools.cache
def _parser():
    from scripts.generate_flag_table import real_parser

    return real_parser()


@contextlib.contextmanager
def _pretend(env):
    import torch
    import torch.utils.deterministic

    _parser()

    def module(name):
        return importlib.import_module(f"megatron.{name}")

    def at_least(package):
        return lambda version, **_: env.releases()[package] >= parse_version(version)

    arguments, configs = module("training.arguments"), module("core.transformer.transformer_config")
    module("core.models.gpt.experimental_attention_variant_module_specs")
    capability = find_device(env.device).capability
    patches = [
        (arguments, "is_te_min_version", at_least("transformer_engine")),
        (arguments, "is_flashinfer_min_version", at_least("flashinfer")),
        (arguments, "get_device_arch_version", lambda: capability[0]),
        (module("training.utils"), "get_device_arch_version", lambda: capability[0]),
        (arguments, "_print_args", lambda *_: None),
        (configs, "is_te_min_version", at_least("transformer_engine")),
        (module("core.utils"), "_missing_tilelang_dsa_kernel_dependencies", list),
        (module("core.utils"), "_missing_cudnn_dsa_kernel_dependencies", list),
        (configs, "get_te_version", lambda: Version(env.versions["transformer_engine"])),
        (torch.cuda, "get_device_capability", lambda *_: capability),
        (torch.cuda, "is_available", lambda: True),
        (torch, "use_deterministic_algorithms", lambda *_: None),
        (torch.utils, "deterministic", types.SimpleNamespace()),
    ]
    for name in ("core.models.common.embeddings.rope_utils", "core.transformer.moe.moe_utils"):
        missing = [key for key, value in vars(module(name)).items() if value is None]
        patches += [(module(name), key, object()) for key in missing if key.startswith("fused_")]
    # Without Transformer Engine, 0.16 leaves these names undefined, not None.
    for name in _PERMUTATIONS:
        vars(module("core.transformer.moe.moe_utils")).setdefault(f"fused_{name}", object())
    with contextlib.ExitStack() as stack:
        for target, name, value in patches:
            if hasattr(target, name):  # each release has its own probes
                stack.enter_context(mock.patch.object(target, name, value))
        stack.enter_context(mock.patch.dict(os.environ, env.variables))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable()
        yield arguments


def parsed_by_megatron(words, env=TARGET):
    """The arguments before and after `validate_args`, and the config that they give."""
    with _pretend(env) as arguments:
        args = _parser().parse_args(words)
        # validate_args appends to lists, and those may be the parser's own defaults.
        vars(args).update({k: v.copy() for k, v in vars(args).items() if type(v) is list})
        args.rank, args.world_size = 0, env.gpus
        parsed = copy.deepcopy(args)
        arguments.validate_args(args)
        return parsed, args, arguments.core_transformer_config_from_args(args)


def ask_megatron(words, env=TARGET):
    """The values of the config that Megatron builds from `words`, or where and why it stops."""
    try:
        *_, config = parsed_by_megatron(words, env)
    except (Exception, SystemExit) as error:
        site = traceback.extract_tb(error.__traceback__)[-1]
        return f"{os.path.basename(site.filename)}:{site.lineno}: {error}"
    return _values_of(config)


def _comparable(value):
    if isinstance(value, enum.Enum) or not isinstance(value := plain(value), list):
        return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else plain(value)
    return [_comparable(entry) for entry in value]


def _held_differently(name):
    """A parsed layout, a function, a migrated field, or a shard count that None stands for."""
    field = FIELDS[name]
    return field.deprecated or name.endswith(("_layout", "init_method", "_shards", "_func"))


def _values_of(config):
    """The fields of one of Megatron's configs that can be compared, as plain values."""
    names = [field.name for field in dataclasses.fields(config)]
    return {
        name: _comparable(getattr(config, name)) for name in names if not _held_differently(name)
    }


def differences(theirs, ours):
    """The fields whose resolved values differ, as (Megatron's, ours)."""
    pairs = {name: (value, _comparable(ours.get(name, "absent"))) for name, value in theirs.items()}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
