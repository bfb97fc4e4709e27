"""What the flags without a field affect. A field says so itself, with `Affects`."""

import re

from moeconf.config.declare import Affects

_NAMES = {
    Affects.MODEL: (
        r"(^|-)(lr|weight-decay|muon|adam|sgd|optimizer$|clip-grad|upcycling|rope|rotary|vocab)\b"
        r"|^train-|^(num-experts|num-layers$|swiglu|squared-relu|quick-geglu|group-query|untie)"
        r"|position-embedding|(disable|add)-\w*-?bias|hybrid-\w+-pattern|^spec$"
    ),
    Affects.BATCH: r"batch-size|seq-length|^seq-len",
    Affects.PRECISION: r"fp(4|8|16|32)|bf16|dtype|loss-scale",
    Affects.LAYOUT: (
        r"parallel-size|pipeline-num-layers|virtual-\w*-?stage|pipeline-stage|ckpt-format"
        r"|distributed-optimizer|fsdp"
    ),
    Affects.STATE: r"^no-(load|save)-|^(finetune|load|save|ckpt-step)$|override-ckpt|opt-param",
}
"""Patterns of names without their dashes, so that a new flag of a known kind is covered."""


def affected_by(flag: str) -> list[Affects]:
    name = flag.lstrip("-").replace("_", "-")
    return [affected for affected, pattern in _NAMES.items() if re.search(pattern, name)]
