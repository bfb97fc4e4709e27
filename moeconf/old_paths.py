"""The modules in which 0.1.0 kept what pickled configs name, and what programs may import."""

import sys
from types import ModuleType

from moeconf import classes
from moeconf.engine import Target
from moeconf.environment import Environment
from moeconf.model import backend


class _Request:
    def __new__(cls, env: Environment, ignore: frozenset[str], *_: object) -> Target:  # type: ignore[misc]
        return Target(env, ignore)


_pipeline = ModuleType("moeconf.pipeline")
vars(_pipeline).update(Request=_Request)
sys.modules["moeconf.pipeline"] = _pipeline
sys.modules["moeconf.config.classes"] = classes
sys.modules["moeconf.backend"] = backend
