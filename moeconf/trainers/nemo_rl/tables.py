"""What NeMo-RL said of itself. scripts/trainer_tables/nemo_rl.py describes the table."""

import functools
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


@functools.cache
def declared_names(section: str) -> dict[str, set[str]]:
    """For a top-level section, and each one below it that has a type: the names that it holds."""
    declared = [program["keys"].get(section) for program in _TABLE["programs"].values()]
    types = {name for row in filter(None, declared) for name in row["types"]}
    names: dict[str, set[str]] = {}
    for key in (key for name in types for key in _TABLE.get(name, ())):
        parent, _, name = f"{section}.{key}".rpartition(".")
        names.setdefault(parent, set()).add(name)
    return names


@functools.lru_cache(maxsize=256)
def is_in_an_example(key: str) -> bool:
    """The types lack some keys that NeMo-RL reads, and that its base configs set."""
    configs = (rows for name, rows in _TABLE.items() if name.endswith(".yaml"))
    return any(key in rows or any(row.startswith(f"{key}.") for row in rows) for rows in configs)


def lacks_resolvers(program: str) -> bool:
    known = _TABLE["programs"].get(f"examples/{os.path.basename(program)}")
    return known is not None and not known["resolvers"]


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
