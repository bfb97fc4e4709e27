"""Megatron-style configs for mixture-of-experts models that check themselves."""

from moeconf import old_pickles, pickling
from moeconf.api import explain, json_schema, load, plan, validate
from moeconf.classes import (
    MLATransformerConfig,
    ModelParallelConfig,
    MoEConfig,
    TransformerConfig,
)
from moeconf.config.fields.residuals import WideResidualConfig
from moeconf.config.init_methods import NormalInit
from moeconf.diagnostics import ConfigError, ConfigWarning, Diagnostic, Location, Report
from moeconf.environment import Environment
from moeconf.readers.reading import ListedVariables

__version__ = "0.3.0"
__all__ = [
    "ConfigError",
    "ConfigWarning",
    "Diagnostic",
    "Environment",
    "ListedVariables",
    "Location",
    "MLATransformerConfig",
    "MoEConfig",
    "ModelParallelConfig",
    "NormalInit",
    "Report",
    "TransformerConfig",
    "WideResidualConfig",
    "explain",
    "json_schema",
    "load",
    "plan",
    "validate",
]

pickling.publish(__name__)
pickling.keep_old_names(old_pickles.OLD_NAMES)
