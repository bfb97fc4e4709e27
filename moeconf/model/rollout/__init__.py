"""The engine that generates an RL job's samples. `pricing.py` works out its memory."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

SCOPE = "rollout"
"""A reader puts the record among a job's views under this name, for the rules on its layout."""


class Rollout(NamedTuple):
    """One replica of the engine, as the trainer starts it."""

    kind: Literal["vllm", "sglang"]
    colocated: bool
    """It shares the GPUs that train."""
    tp: int = 1
    pp: int = 1
    ep: int = 1
    """1 where TP cuts each expert."""
    dp: int = 1
    """The ranks that take different requests in attention, and share the experts. A replica has
    `tp * pp * dp` GPUs."""
    gpus: int | None = None
    """Those of all replicas."""
    precision: Literal["model", "fp8", "int4", "fp4"] = "model"
    cache_precision: Literal["model", "fp8"] = "model"
    share: float | None = None
    """Of the card, for the weights and the cache. None for the engine's default."""
    model_length: int | None = None
    """The longest sequence that it is told to take. None for the model's own."""
    longest_sample: int | None = None
    """Prompt plus response, as far as the job limits them."""
    sleep: Literal["never", "keeps weights", "weights to host", "drops weights"] = "drops weights"
    """What a colocated engine does while the trainer works. It frees its cache unless `never`."""
    keys: Mapping[str, str] = {}
    """The trainer's key behind each of these attributes, for messages and fixes."""
