"""The functions of the public interface."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar, overload

from moeconf.checking import Input, check
from moeconf.classes import ModelParallelConfig, TransformerConfig
from moeconf.classes.base import config_or_raise
from moeconf.config.versions import minor_of
from moeconf.diagnostics import ConfigError, Report
from moeconf.environment import Environment

Config = TypeVar("Config", bound=ModelParallelConfig)
Folder = str | os.PathLike[str]


def validate(
    path_or_mapping: Input | ModelParallelConfig,
    cls: type[ModelParallelConfig] | None = None,
    env: Environment | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Input | None = None,
    script_args: Sequence[str] = (),
    checkpoint: Folder | None = None,
) -> Report:
    """Check a config of any readable format, and report every finding. Bad input never raises.

    Args:
        path_or_mapping: A file, what it would hold, a config of moeconf's or Megatron's,
            Megatron Bridge's `ConfigContainer`, the argparse `Namespace` of a Megatron job, or a
            list of its flags.
        cls: The config class. By default it follows from the values.
        env: The target. Rules that need a fact which it lacks are listed in `Report.unchecked`.
        overrides: Values that replace the file's.
        model: A Hugging Face config.json, or its folder, for whatever the file does not say.
        script_args: The arguments of a shell script.
        checkpoint: A copy of the small files of the checkpoint that the job loads. Without it,
            the job's own folder is compared, if that is on this machine.
    """
    checked = check(
        path_or_mapping, cls, env, overrides, model, script_args=script_args, checkpoint=checkpoint
    )
    return checked.report


@overload
def load(
    path_or_mapping: Input | ModelParallelConfig,
    cls: type[Config],
    env: Environment | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Input | None = None,
    script_args: Sequence[str] = (),
    checkpoint: Folder | None = None,
) -> Config: ...
@overload
def load(
    path_or_mapping: Input | ModelParallelConfig,
    cls: None = None,
    env: Environment | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Input | None = None,
    script_args: Sequence[str] = (),
    checkpoint: Folder | None = None,
) -> TransformerConfig: ...
def load(
    path_or_mapping: Input | ModelParallelConfig,
    cls: type[ModelParallelConfig] | None = None,
    env: Environment | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Input | None = None,
    script_args: Sequence[str] = (),
    checkpoint: Folder | None = None,
) -> Any:
    """Build a config from the arguments of `validate`.

    Raises `ConfigError` with every error, and emits a `ConfigWarning` for each warning.
    """
    checked = check(
        path_or_mapping, cls, env, overrides, model, script_args=script_args, checkpoint=checkpoint
    )
    return config_or_raise(checked.complete().report)


def explain(
    path_or_mapping: Input | ModelParallelConfig,
    cls: type[ModelParallelConfig] | None = None,
    env: Environment | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Input | None = None,
    script_args: Sequence[str] = (),
    checkpoint: Folder | None = None,
) -> dict[str, Any]:
    """What `moeconf explain --format json` prints, from the arguments of `validate`.

    Raises `ConfigError` with every error.
    """
    from moeconf.planning.explanation import explanation

    checked = check(
        path_or_mapping, cls, env, overrides, model, script_args=script_args, checkpoint=checkpoint
    ).complete()
    if checked.report.config is None:
        raise ConfigError(checked.report.errors)
    if not isinstance(checked.report.config, TransformerConfig):
        raise TypeError("a ModelParallelConfig has no model to explain")
    return explanation(checked)


def json_schema(megatron: str | None = None) -> dict[str, Any]:
    """The JSON Schema (draft-07) of a flat config file, for one release of Megatron."""
    from moeconf import schema

    return schema.json_schema(None if megatron is None else minor_of(megatron))


def plan(
    path_or_mapping: Input | ModelParallelConfig,
    env: Environment,
    overrides: Mapping[str, Any] | None = None,
    model: Input | None = None,
    top: int = 5,
    keep: Collection[str] = (),
    script_args: Sequence[str] = (),
    tokens: float | str | None = None,
    checkpoint: Folder | None = None,
) -> dict[str, Any]:
    """Find layouts that start and fit, the best first, as `moeconf plan --format json` does.

    `keep` names fields that stay as the file has them. Each layout's `overrides` include those
    that are passed here. With the `tokens` to train on, such as 1e12 or "15T", each estimate has
    days. Raises `ConfigError` for a fault that no layout mends.
    """
    from moeconf.planning.planner import make_plan
    from moeconf.planning.throughput import token_count

    total = None if tokens is None else token_count(tokens)
    checked = check(
        path_or_mapping, None, env, overrides, model, script_args=script_args, checkpoint=checkpoint
    )
    return make_plan(checked, top, keep).as_json(overrides or {}, total)
