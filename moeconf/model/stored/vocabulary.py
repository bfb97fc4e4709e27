"""The rows of the embedding, from Megatron's arguments."""

import math
from collections.abc import Mapping
from typing import Any

from moeconf.config.versions import Minor, Span

PADDING = ("make_vocab_size_divisible_by", "tensor_model_parallel_size")
"""The rows are a multiple of their product."""
_ADDS_AN_END_TOKEN = Span(until="0.17")


def tokens_of(arguments: Mapping[str, Any], release: Minor) -> int | None:
    """None for a real tokenizer: Megatron takes the size from that, and not from --vocab-size."""
    size, kind = arguments.get("vocab_size"), arguments.get("tokenizer_type", ...)
    if type(size) is not int or size < 1:
        return None
    if kind == "NullTokenizer":
        return size + (release in _ADDS_AN_END_TOKEN)
    return size if kind is None and not arguments.get("vocab_file") else None


def padded_rows(arguments: Mapping[str, Any], release: Minor) -> int | None:
    if type(stated := arguments.get("padded_vocab_size")) is int and stated > 0:
        return stated
    tokens = tokens_of(arguments, release)
    return rows_from(tokens, arguments) if tokens and _multiple(arguments) else None


def rows_from(tokens: int, arguments: Mapping[str, Any]) -> int:
    return tokens + -tokens % (_multiple(arguments) or 1)


def _multiple(arguments: Mapping[str, Any]) -> int | None:
    factors: list[Any] = [arguments.get(dest) for dest in PADDING]
    return math.prod(factors) if all(type(each) is int and each > 0 for each in factors) else None
