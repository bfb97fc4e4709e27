"""The engine: judges a job by a release, for a target. It knows no file format and no class."""

from moeconf.engine.evaluation import evaluate, ignored_errors, is_silenced
from moeconf.engine.fixes import judge
from moeconf.engine.job import Job, Target

__all__ = ["Job", "Target", "evaluate", "ignored_errors", "is_silenced", "judge"]
