"""Megatron-style configs for mixture-of-experts models that check themselves."""

from moeconf import old_paths as old_paths
from moeconf.api import explain, json_schema, load, plan, validate
from moeconf.classes import (
    MLATransformerConfig,
    ModelParallelConfig,
    MoEConfig,
    TransformerConfig,
)
from moeconf.diagnostics import ConfigError, ConfigWarning, Diagnostic, Location, Report
from moeconf.environment import Environment

__version__ = "0.3.0"
__all__ = [
    "ConfigError",
    "ConfigWarning",
    "Diagnostic",
    "Environment",
    "Location",
    "MLATransformerConfig",
    "MoEConfig",
    "ModelParallelConfig",
    "Report",
    "TransformerConfig",
    "explain",
    "json_schema",
    "load",
    "plan",
    "validate",
]
