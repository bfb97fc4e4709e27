"""`validate` and `load`."""

from collections.abc import Mapping
from typing import Any

from moeconf.config.base import config_or_raise, construct
from moeconf.config.classes import ModelParallelConfig, class_for
from moeconf.diagnostics import Report
from moeconf.environment import Environment
from moeconf.pipeline import Request


def validate(
    path_or_mapping: Mapping[str, Any],
    cls: type[ModelParallelConfig] | None = None,
    env: Environment | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Report:
    """Check a config and report every finding."""
    values = {**path_or_mapping, **(overrides or {})}
    return construct(cls or class_for(values), values, Request(env or Environment()))


def load(
    path_or_mapping: Mapping[str, Any],
    cls: type[ModelParallelConfig] | None = None,
    env: Environment | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    """Build a config, or raise `ConfigError`."""
    return config_or_raise(validate(path_or_mapping, cls, env, overrides))
