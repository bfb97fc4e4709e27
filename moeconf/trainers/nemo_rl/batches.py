"""The batch sizes and the sequence length that NeMo-RL hands to Megatron."""

from typing import Any

from moeconf.config.declare import PositiveInt
from moeconf.rules.edits import CP, TP
from moeconf.trainers.common.keys import Keys

_FP8_ALIGNMENT = {"blockwise": 128, "mxfp8": 32}
_USUAL_FP8_ALIGNMENT = 16
_BY_TOKENS = ("dynamic_batching", "sequence_packing")


def batching_of(keys: Keys, role: str) -> str:
    """The section whose token budgets hold, if one is known to be enabled."""
    return next((name for name in _BY_TOKENS if keys.is_on(f"{role}.{name}.enabled")), "")


def read_batches(keys: Keys, role: str) -> None:
    keys.copy("global_batch_size", f"{role}.train_global_batch_size")
    with keys.making("micro_batch_size", "max_tokens_per_gpu"):
        _read_micro_batch(keys, role)
    with keys.making("seq_length"):
        key = f"{role}.max_total_sequence_length"
        length, multiple = keys.get(key, PositiveInt), _padding(keys.reading.values)
        keys.set("seq_length", _divided_up(length, multiple) * multiple, key)


def _read_micro_batch(keys: Keys, role: str) -> None:
    """Dynamic batching and sequence packing count tokens. Otherwise sequences are counted."""
    for section in (f"{role}.{name}" for name in _BY_TOKENS):
        if keys.get(f"{section}.enabled", bool, default=False):
            keys.set("micro_batch_size", 1)
            key = f"{section}.train_mb_tokens"
            ranks = keys.get(f"{role}.megatron_cfg.{CP}", quiet=True)
            if keys.has(key) and _is_a_size(ranks):
                keys.set("max_tokens_per_gpu", _divided_up(keys.get(key, PositiveInt), ranks), key)
            return
    keys.copy("micro_batch_size", f"{role}.train_micro_batch_size")


def _padding(values: dict[str, Any]) -> int:
    """Batches are padded for the ranks and kernels, so the stated length need not suit them."""
    multiple = 1
    if values.get("sequence_parallel") and _is_a_size(values.get(TP)):
        multiple *= values[TP]
    if values.get(CP) != 1:
        multiple *= 2 * values[CP] if _is_a_size(values.get(CP)) else 2
    if values.get("fp8"):
        multiple *= _FP8_ALIGNMENT.get(str(values.get("fp8_recipe")), _USUAL_FP8_ALIGNMENT)
    return multiple


def _is_a_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _divided_up(total: int, parts: int) -> int:
    return (total + parts - 1) // parts
