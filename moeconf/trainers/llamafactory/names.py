"""LlamaFactory's keys: which are fields, which are its own, and what they default to."""

import enum
from typing import Any

from moeconf.config.catalog import JOB_SETTINGS
from moeconf.config.declare import PositiveInt
from moeconf.readers.coverage import Coverage
from moeconf.readers.misplaced import is_unmistakable
from moeconf.readers.values import FIELDS
from moeconf.syntax.document import Document
from moeconf.trainers.common.tables import load_table

_TABLE = load_table("moeconf.trainers.llamafactory").sections
_BRIDGE_ROWS = _TABLE["bridge"]


class BackEnd(enum.Enum):
    """Each value is the back end's section of the table."""

    BRIDGE = "bridge"
    MCORE_ADAPTER = "mca"


FIELD_OF_KEY = {"cutoff_len": "seq_length", "per_device_train_batch_size": "micro_batch_size"}
"""The keys that are not named like their fields."""
NOT_MEGATRONS = ("fp8", "moe_aux_loss_coef")
"""Keys for LlamaFactory's other trainers, which look like fields.

As the name of a format, and not as a switch, `fp8` is mcore_adapter's."""

BRIDGE_ONLY = frozenset(_BRIDGE_ROWS.keys() - FIELDS.keys())
"""The Bridge back end's own settings. A file that has one is meant for it."""
BRIDGE_KEYS = frozenset(
    [*(_BRIDGE_ROWS.keys() & FIELDS.keys()), *FIELD_OF_KEY, *JOB_SETTINGS, "bf16", "fp16"]
)
"""The keys that set a field under the Bridge back end. Other fields go in extra_config."""

_TYPES = {"bool": bool, "str": str}
OWN: dict[str, Any] = {
    **{key: _TYPES.get(_BRIDGE_ROWS[key]["types"][0], object) for key in sorted(BRIDGE_ONLY)},
    "extra_config": object,
    "additional_configs": object,
    "gradient_accumulation_steps": PositiveInt,
    "model_name_or_path": str,
    "stage": str,
    "quantization_bit": object,
    "deepspeed": object,
}
"""The settings that are read and are no fields, each with the type that its value must have."""


def coverage(document: Document) -> Coverage:
    """Any trainer that is built on transformers has most of the keys that are not read."""
    read = {*FIELDS, *OWN, *FIELD_OF_KEY, *_TABLE["mca"]}
    found = Coverage(document)
    found.add((), read, silent=_TABLE["common"].keys() - read)
    marks = {"stage", "finetuning_type", "template", "cutoff_len", *BRIDGE_ONLY}
    is_marked = any(key in marks or is_unmistakable(str(key)) for key in document.root)
    found.has_other_outline = found.strange > 1 and not is_marked
    return found


def default_of(key: str, back_end: BackEnd = BackEnd.BRIDGE) -> Any:
    row = _TABLE[back_end.value].get(key) or _TABLE["common"][key]
    return row["default"]
