"""The engine that generates an RL job's samples. `pricing.py` works out its memory."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from moeconf.diagnostics import Location

SCOPE = "rollout"
"""A reader puts the record among a job's views under this name, for the rules on its layout."""

Precision = Literal["model", "fp8", "plain fp8", "int4", "fp4", "fp4 and fp8"]
"""`fp8` has a scale for each block of 128 by 128, and `plain fp8` one for a tensor or a row. The
4-bit ones are for the routed experts alone. `fp4 and fp8` has the other weights in FP8."""
NAMES = {"vllm": "vLLM", "sglang": "SGLang"}


class Rollout(NamedTuple):
    """One replica of the engine. Each size is the one that the engine itself is given."""

    kind: Literal["vllm", "sglang"]
    colocated: bool
    """It shares the GPUs that train."""
    tp: int = 1
    pp: int = 1
    ep: int = 1
    """For vLLM, anything above 1 deals whole experts to all of a stage's GPUs."""
    dp: int = 1
    """The ranks that take different requests in attention, and share the experts. vLLM starts `tp`
    GPUs for each. SGLang, with DP attention, divides its `tp` among them."""
    gpus: int | None = None
    """Those of all replicas. None for the job's own if it is colocated, or else for unknown."""
    precision: Precision = "model"
    precision_is_assumed: bool = False
    """The checkpoint was not found, so it may be quantized further."""
    cache_precision: Literal["model", "fp8"] = "model"
    share: float | None = None
    """Of the card, for the weights and the cache. None for the engine's default."""
    model_length: int | None = None
    """The longest sequence that it is told to take. None for the model's own."""
    longest_sample: int | None = None
    """Prompt plus response, as far as the job limits them."""
    sleep: Literal["never", "keeps weights", "weights to host", "drops weights"] = "drops weights"
    """What a colocated engine does while the trainer works. It frees its cache unless `never`."""
    leaves_gpus_idle: bool = False
    """The trainer starts as many replicas as go into the GPUs, and leaves the rest idle."""
    refuses_longer_samples: bool = False
    """The trainer stops if `model_length` is below `longest_sample`, and does not cut responses."""
    keys: Mapping[str, str] = {}
    locations: Mapping[str, Location | None] = {}
    """The trainer's key behind each of these attributes, as `--set` takes it, and its place."""

    @property
    def name(self) -> str:
        return NAMES[self.kind]

    @property
    def stage_gpus(self) -> int:
        """Those of one pipeline stage of a replica."""
        return self.tp * self.dp if self.kind == "vllm" else self.tp

    @property
    def replica_gpus(self) -> int:
        return self.stage_gpus * self.pp

    @property
    def attention_tp(self) -> int:
        return max(1, self.stage_gpus // self.dp)

    @property
    def expert_tp(self) -> int:
        """Into how many pieces each expert is cut."""
        if self.kind == "vllm" and self.ep > 1:
            return 1
        return max(1, self.stage_gpus // self.ep)
