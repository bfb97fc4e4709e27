"""A check that ms-swift and slime both make."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import Problem, Problems
from moeconf.rules.edits import PP

STAGE_SIZES = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")


def stage_sizes_at_one_stage(c: Subject) -> Problems:
    if c.pipeline_model_parallel_size == 1:
        given = [name for name in STAGE_SIZES if getattr(c, name) is not None]
        if given:
            message = "a first or last stage has a size of its own, but PP is 1"
            yield Problem(message, (*given, PP), fixes=[dict.fromkeys(given)])
