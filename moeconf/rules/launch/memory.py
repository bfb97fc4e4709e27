"""A job's peak memory against the GPU's and the node's. moeconf.sizing works these out."""

from moeconf.rules.declare import reported
from moeconf.rules.edits import EP
from moeconf.rules.launch.examples import BF16, MOE

_SIZED = {"seq_length": 1024, "micro_batch_size": 1, "vocab_size": 32000}
_WIDE = {**MOE, **BF16, **_SIZED, "hidden_size": 8192, "moe_ffn_hidden_size": 16384}

MODEL_DOES_NOT_FIT = reported(
    "MEM501",
    "model_does_not_fit",
    """Every phase of the job must fit the device. This is an error where even the certain part of
    the peak is more than 10% too large. It is a warning where the peak, with an allowance for the
    allocator, NCCL and the CUDA context, takes more than 97% of the device. Where unknown settings
    decide, the check is partial. It never stops `explain`, `plan`, `resolve`, `run` or `load`.""",
    "`moeconf explain` shows what takes the memory, and the changes that free the most.",
    origin="launch",
    bad=_WIDE,
    good={EP: 8},
    env={"gpus": 8, "device": "h100"},
)

HOST_DOES_NOT_FIT = reported(
    "MEM502",
    "host_memory_runs_out",
    """A node must hold what its GPUs' processes offload, back up and save. This is judged as MEM501
    is, once the target gives a node's memory. No measurement stands behind the figure, so it is a
    warning unless half of it is still too large.""",
    "`moeconf explain` shows what takes it. Offload less, or spread the job over more nodes.",
    origin="launch",
    bad={**_WIDE, EP: 8, "optimizer_cpu_offload": True, "use_precision_aware_optimizer": True},
    good={"optimizer_cpu_offload": False},
    env={"gpus": 8, "host_memory": 64},
)

ENGINE_DOES_NOT_FIT = reported(
    "MEM503",
    "engine_does_not_fit_its_share",
    """A roll-out engine keeps its weights and its cache within a share of the card. vLLM does not
    start unless that holds one sequence of its model length. SGLang does not start unless it holds
    the weights, and refuses the samples that its cache cannot hold. This is an error where the
    share is more than 10% too small. Like MEM501, it stops only `validate`.""",
    "Raise the engine's share of the card or its TP, or lower its model length.",
    origin="launch",
)

MEMORY = frozenset({MODEL_DOES_NOT_FIT.code, HOST_DOES_NOT_FIT.code, ENGINE_DOES_NOT_FIT.code})
"""Their codes."""
