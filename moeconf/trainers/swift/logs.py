"""ms-swift in a log: the arguments that it prints once it has worked through them."""

from typing import Any

from moeconf.readers.reading import File, Reading
from moeconf.syntax.document import Document
from moeconf.trainers.swift import launch, table

_OFF_AS_A_WORD = ("recompute_granularity", "moe_router_dtype")
"""Their defaults are not None, and the option that gives None is `none`."""
_OF_THE_OPTIMIZER = ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "uint8": "fp8"}


def read_config(file: File) -> list[Reading]:
    printed = file.document
    options = {name: _as_given(name, printed.root[name]) for name in printed.root}
    kept = {
        name: value
        for name, value in options.items()
        if name in table.OPTIONS and value not in (None, [], {})
    }
    document = Document(kept)
    document.entries = {id(kept): printed.entries.get(id(printed.root), {})}
    return launch.read(file._replace(document=document))


def _as_given(name: str, value: Any) -> Any:
    if value is None and name in _OFF_AS_A_WORD:
        return "none"
    return _DTYPES.get(str(value), value) if name in _OF_THE_OPTIMIZER else value
