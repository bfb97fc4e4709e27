"""The private names in pickles of releases 0.1.0 and 0.2.0. Later pickles have public ones.

Names that are still right are listed too, so that their files are free to move.
"""

from typing import Any, Self

from moeconf.classes import MLATransformerConfig, ModelParallelConfig, MoEConfig, TransformerConfig
from moeconf.config.fields.residuals import WideResidualConfig
from moeconf.config.init_methods import NormalInit
from moeconf.diagnostics import ConfigError, ConfigWarning, Diagnostic, Location, Report
from moeconf.environment import Environment
from moeconf.readers.reading import ListedVariables


class _StoredTarget(tuple[Any, ...]):
    """Stands in for the named tuple in which a config kept its environment and ignored codes."""

    def __new__(cls, *items: Any) -> Self:
        return super().__new__(cls, items)


_CONFIGS = {
    "ModelParallelConfig": ModelParallelConfig,
    "TransformerConfig": TransformerConfig,
    "MLATransformerConfig": MLATransformerConfig,
    "MoEConfig": MoEConfig,
}
OLD_NAMES: dict[str, dict[str, Any]] = {
    # 0.1.0
    "moeconf.config.classes": _CONFIGS,
    "moeconf.pipeline": {"Request": _StoredTarget},
    # 0.2.0
    "moeconf.classes": _CONFIGS,
    "moeconf.engine.job": {"Target": _StoredTarget},
    "moeconf.formats.reading": {"ListedVariables": ListedVariables},
    # Both
    "moeconf.config.fields.residuals": {"WideResidualConfig": WideResidualConfig},
    "moeconf.config.init_methods": {"NormalInit": NormalInit},
    "moeconf.diagnostics": {
        "ConfigError": ConfigError,
        "ConfigWarning": ConfigWarning,
        "Diagnostic": Diagnostic,
        "Location": Location,
        "Report": Report,
    },
    "moeconf.environment": {"Environment": Environment},
}
