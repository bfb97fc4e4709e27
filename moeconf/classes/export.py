"""Resolved values as plain YAML, and to and from Megatron's own objects."""

import contextlib
import dataclasses
import importlib
from collections.abc import Container, Mapping
from types import NoneType
from typing import Any

from moeconf.config.catalog import OWNERS, Catalog, declared, off_values
from moeconf.config.derive import DERIVED
from moeconf.config.derive.initialization import (
    default_embedding_init,
    default_init,
    default_output_init,
)
from moeconf.config.fields.residuals import WideResidualConfig
from moeconf.config.init_methods import NormalInit
from moeconf.config.plain import plain
from moeconf.config.subject import Scope, Subject, Unknown
from moeconf.config.typecheck import Anything, Mismatch
from moeconf.releases import DEFAULT, release

_SCALARS = frozenset({bool, int, float, str, NoneType})
_INIT_METHODS = ("init_method", "output_layer_init_method", "embedding_init_method")
_DTYPES = ("params_dtype", "autocast_dtype", "pipeline_dtype", "mamba_training_ssm_states_dtype")
_ACTIVATION_HOMES = {
    "squared_relu": "megatron.core.activations",
    "quick_gelu": "megatron.core.fusions.fused_bias_geglu",
}


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Resolved values as YAML holds them, without the fields that their release lacks.

    An init method that resolving would give is None.
    """
    written = {**values, **dict.fromkeys(_derived_init_methods(values))}
    version = written.get("megatron_version")
    for name, off in ({"megatron_version": None} | off_values(release(version).minor)).items():
        if name in written and type(written[name]) is type(off) and written[name] == off:
            del written[name]
    for name, value in written.items():
        if type(value) not in _SCALARS:
            opaque = name in OWNERS and isinstance(declared(name).shape, Anything)
            written[name] = value if opaque else _plain_copy(value, depth=8)
    return written


def _derived_init_methods(values: Mapping[str, Any]) -> list[str]:
    c, derived = Subject(values), []
    with contextlib.suppress(Unknown):
        if c.init_method == default_init(c):
            derived.append("init_method")
        if c.embedding_init_method == default_embedding_init(c, None if derived else c.init_method):
            derived.append("embedding_init_method")
        if c.output_layer_init_method == default_output_init(c):
            derived.append("output_layer_init_method")
    return derived


def _plain_copy(value: Any, depth: int) -> Any:
    """No declared type nests `depth` deep; what a free-form mapping holds below that is shared."""
    if depth == 0:
        return value
    value = plain(value)
    if isinstance(value, NormalInit | WideResidualConfig):
        value = vars(value)
    if isinstance(value, list):
        return [_plain_copy(entry, depth - 1) for entry in value]
    if isinstance(value, dict):
        return {key: _plain_copy(entry, depth - 1) for key, entry in value.items()}
    return value


def is_megatrons(config: Any) -> bool:
    """Whether it is one of Megatron's configs, or of a class that a trainer derives from one."""
    bases = [(base.__module__, base.__name__) for base in type(config).__mro__]
    return ("megatron.core.model_parallel_config", "ModelParallelConfig") in bases


def megatron_values(config: Any, catalog: Catalog) -> dict[str, Any]:
    """The fields of a resolved Megatron config that `catalog` has too."""
    if not dataclasses.is_dataclass(config):
        raise TypeError(f"expected a config of moeconf or Megatron, not {type(config).__name__}")
    values = {name: getattr(config, name) for name in catalog.fields if hasattr(config, name)}
    if is_megatrons(config) and release(installed_version()) is not DEFAULT:
        values["megatron_version"] = release(installed_version()).minor
    # Megatron leaves migrated fields set, and refuses some of them beside their successors.
    minor = release(values.get("megatron_version")).minor
    given = (name for name in DERIVED if values.get(name) is not None and values[name] is not False)
    migrated = {name for name in given if declared(name).in_release(minor).deprecated}
    return {name: value for name, value in values.items() if name not in migrated}


def installed_version() -> str:
    return str(_megatron_module("megatron.core").__version__)


def _megatron_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        message = f"to_megatron needs megatron-core, which failed to import: {error}"
        raise ImportError(message) from error


def kept_defaults(own: Catalog, other: Catalog) -> dict[str, Any]:
    """The defaults that must be stated for a config to mean the same in another release."""
    kept = {}
    for name, field in own.fields.items():
        differs = name in other.fields and field.default not in (None, other.defaults[name])
        if differs and not field.deprecated:
            with contextlib.suppress(Mismatch):
                kept[name] = other.fields[name].check(field.default)
    return kept


def build_megatron(values: Mapping[str, Any], scopes: Container[Scope]) -> Any:
    """Construct Megatron's config from the `to_dict` of a config with these scopes."""
    module = _megatron_module("megatron.core.transformer.transformer_config")
    if "mla" in scopes or ("moe" in scopes and values["multi_latent_attention"]):
        cls = module.MLATransformerConfig
    else:
        cls = module.TransformerConfig if "transformer" in scopes else module.ModelParallelConfig
    names = [field.name for field in dataclasses.fields(cls) if field.name in values]
    return cls(**{name: _megatron_object(name, values[name], module) for name in names})


def _megatron_object(name: str, value: Any, module: Any) -> Any:
    """What Megatron wants in place of a plain value. It reads its other enums' names itself."""
    import torch

    if value is None or callable(value):
        return value
    if name in _DTYPES:
        return getattr(torch, value)
    if name in _INIT_METHODS:
        return module.init_method_normal(value["std"])
    if name == "activation_func":
        home = _ACTIVATION_HOMES.get(value, "torch.nn.functional")
        return getattr(importlib.import_module(home), value)
    if name == "attention_backend":
        return module.AttnBackend[value]
    if name == "wide_residual":
        return module.WideResidualConfig(**value)
    return tuple(value) if name == "window_size" else value
