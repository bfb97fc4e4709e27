"""LlamaFactory's own checks."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import Problems, reported, schema_error
from moeconf.rules.edits import TP


@schema_error(
    "LLF001",
    hint="Correct the setting.",
    bad="model_name_or_path: Qwen/Qwen3-8B\nsequence_parallel: true",
    scope="llamafactory",
    spoils=("recompute_num_layers",),
)
def bad_llamafactory_setting(c: Subject) -> Problems:
    """LlamaFactory checks its Megatron settings as it starts, and refuses keys that it lacks."""
    t = c.views["llamafactory"]
    if t["back_end"] == "mca":
        return
    if t["recompute_num_layers"] == 0 and t["recompute_num_layers"] is not False:
        yield t.problem("recompute_num_layers must be at least 1, not 0", "recompute_num_layers")
    if t["sequence_parallel"] is True and t[TP] == 1:
        yield t.problem(
            f"sequence_parallel is on, which needs a {TP} above 1",
            "sequence_parallel",
            TP,
            hint="Turn it off. Only the mcore_adapter back end (--var USE_MCA=1) does that itself.",
            fix={"sequence_parallel": False},
        )


BAD_EXTRA_CONFIG = reported(
    "LLF002",
    "bad_extra_config",
    "extra_config is a JSON object, or the path of one, whose keys are paths into Bridge's config.",
    'Write it as \'{"model.moe_router_topk": 4, "train.train_iters": 100}\'.',
)
