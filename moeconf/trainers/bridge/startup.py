"""The adjustments that Megatron Bridge makes before it lets Megatron check a config."""

from moeconf.model.trainer_stack import BUILT_BY_BRIDGE
from moeconf.readers.reading import Reading
from moeconf.readers.values import takes

_ETP = "expert_tensor_parallel_size"


def finalize(reading: Reading) -> None:
    reading.views[BUILT_BY_BRIDGE] = True
    values = reading.values
    if values.get("pipeline_dtype") is None and takes("params_dtype", values.get("params_dtype")):
        reading.set("pipeline_dtype", values["params_dtype"])
    if values.get("wgrad_deferral_limit") == -1 and not values.get("defer_embedding_wgrad_compute"):
        del values["wgrad_deferral_limit"]  # Bridge's mark for a limit that is not in use
    if values.get("tensor_model_parallel_size") == 1:
        if values.get("sequence_parallel") is True:
            reading.set("sequence_parallel", False)
            reading.notes.append("sequence_parallel is turned off at a tensor-parallel size of 1")
        if _ETP in reading.open:
            values.setdefault(_ETP, 1)
    # With expert parallelism, Bridge splits no expert unless it is told to.
    if values.get("expert_model_parallel_size", 1) != 1:
        if _ETP in reading.open:
            reading.open[_ETP] = 1
        elif values.get(_ETP) is None:
            reading.set(_ETP, 1)
