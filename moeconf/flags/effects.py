"""What a flag or a trainer's key affects, if it has no field. A field says so with `Affects`."""

import re

from moeconf.config.declare import Affects

_NAMES = {
    Affects.MODEL: (
        r"(^|-)(lr|weight-decay|muon|adam|sgd|optimizer$|clip-grad|upcycling|rope|vocab|mtp)\b"
        r"|^train-|^(num-experts|num-layers$|swiglu|squared-relu|quick-geglu|group-query|untie)"
        r"|rotary|position-embedding|(disable|add)-\w*-?bias|hybrid-\w+-pattern|^spec$"
    ),
    Affects.BATCH: r"batch-size|batching|packing|seq-len|max-token|(max|prompt|response)-len",
    Affects.PRECISION: r"fp(4|8|16|32)|bf16|dtype|loss-scale",
    Affects.LAYOUT: (
        r"parallel-size|pipeline-num-layers|virtual-\w*-?stage|pipeline-stage|ckpt-format"
        r"|distributed-optimizer|fsdp|mbridge|overlap-grad-reduce|ddp-(bucket-size|num-buckets)"
    ),
    Affects.STATE: (
        r"^no-(load|save)-|^(finetune|load|save|ckpt-step)$|override-ckpt|opt-param"
        r"|load-(optim|rng|contents)$|ckpt-strictness"
    ),
}
"""Patterns of names that are written with dashes, so that a new flag of a known kind is covered."""


def affected_by(setting: str) -> list[Affects]:
    name = re.sub(r"[_.]", "-", setting.lstrip("-"))
    return [affected for affected, pattern in _NAMES.items() if re.search(pattern, name)]
