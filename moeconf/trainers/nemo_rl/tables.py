"""What NeMo-RL said of itself. scripts/trainer_tables/nemo_rl.py describes the table."""

import os
from typing import Any

from moeconf.readers.coverage import Coverage
from moeconf.syntax.document import Document
from moeconf.trainers.common.tables import load_table

_TABLE = load_table("moeconf.trainers.nemo_rl").sections
_SETUP = _TABLE["setup"]

DECLARED_KEYS = frozenset(
    key.split(".")[1] for key in _TABLE["PolicyConfig"] if key.startswith("megatron_cfg.")
)
"""The keys in the type of `megatron_cfg`."""
MEGATRON_KEYS = DECLARED_KEYS.union(_SETUP)
"""Those, and the further ones that the model's set-up looks up there."""
REQUIRED_KEYS = frozenset(key for key, row in _SETUP.items() if row.get("required"))
"""The keys of `megatron_cfg` without which the set-up stops."""
BASE_VALUES: dict[str, Any] = {key: row["base"] for key, row in _SETUP.items() if "base" in row}
"""`megatron_cfg` in the config from which most recipes derive."""


def coverage(document: Document) -> Coverage | None:
    if "megatron_cfg" in document.root["policy"]:
        return None
    found = Coverage(document)
    found.add(("policy",), {key.partition(".")[0] for key in _TABLE["PolicyConfig"]})
    return found


def rows_of(key: str) -> list[dict[str, Any]]:
    """The declarations of a dotted key: one for each type that programs give its section."""
    section, _, inside = key.partition(".")
    declared = [program["keys"].get(section) for program in _TABLE["programs"].values()]
    names = dict.fromkeys(name for row in filter(None, declared) for name in row["types"])
    return [_TABLE[name][inside] for name in names if inside in _TABLE.get(name, ())]


def default_of(key: str) -> Any:
    """For a key of one of the few sections whose type has defaults."""
    return rows_of(key)[0]["default"]


def usual_config(program: str) -> str:
    """The path of the config that a program loads when it is given none."""
    folder, name = os.path.split(program)
    for known, row in _TABLE["programs"].items():
        if os.path.basename(known) == name:
            inside = os.path.relpath(row["config"], os.path.dirname(known))
            return os.path.join(folder, inside)
    # A copy of one of the examples is likely to follow their pattern.
    stem = name.removeprefix("run_").removesuffix(".py")
    return os.path.join(folder, "configs", f"{stem}.yaml")
