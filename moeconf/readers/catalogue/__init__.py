"""The public models that moeconf knows by name. models.yaml declares them."""

import copy
import functools
import os
import re
from typing import Any, NamedTuple

import yaml

_DECLARATIONS = os.path.join(os.path.dirname(__file__), "models.yaml")
_CACHED_REPOSITORY = re.compile(r"models--[^/]*?--(?P<name>[^/]+)(/snapshots(/[^/]+)?)?$")


class Entry(NamedTuple):
    """One model, or one of its variants."""

    base: str
    """The name without a suffix."""
    suffix: str
    owner: str
    """The publisher's account on the hub."""
    config: dict[str, Any]
    """The keys of its config.json that moeconf reads, and the sizes of its encoders."""
    open: frozenset[str]
    """The fields for which no source gives this variant's value."""
    parameters: int | str
    """The published count of the model without a suffix: exact, or rounded as in "12B"."""
    encoder_parameters: int | None
    """Those of its vision and audio encoders, with their projections, where that is known."""
    sources: dict[str, str]

    @property
    def name(self) -> str:
        return self.base + self.suffix

    @property
    def family(self) -> str:
        return str(self.config["model_type"])


def look_up(name: str) -> Entry | None:
    """The entry for a model's name, its hub id, or the path of its folder.

    Case does not matter, and dots, dashes and underscores are alike. Only the last part of a path
    counts, and it must be a whole name: `Qwen3-8B-5layer` is no match.
    """
    found = _names().get(_folded(_last_part(name)))
    return _entry(*found) if found else None


def entries() -> list[Entry]:
    """Every model, followed by its variants."""
    return [_entry(base, suffix) for base, suffix in _variants()]


def _last_part(path: str) -> str:
    path = re.sub(r"[/\\]+", "/", path.strip()).removesuffix("/.").rstrip("/")
    if cached := _CACHED_REPOSITORY.search(path):
        return cached["name"]
    return path.rpartition("/")[2]


def _folded(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.lower())


@functools.cache
def _declarations() -> dict[str, dict[str, Any]]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    with open(_DECLARATIONS, "rb") as file:
        declared: dict[str, dict[str, Any]] = yaml.load(file, loader)
    return declared


def _variants() -> list[tuple[str, str]]:
    models = _declarations()["models"]
    return [(base, end) for base in models for end in ("", *models[base].get("suffixes", ()))]


@functools.cache
def _names() -> dict[str, tuple[str, str]]:
    """Each folded name, also as download tools write it, with the owner in front."""
    names = {}
    for base, suffix in _variants():
        model = _declarations()["models"][base]
        for owner in ("", f"{model['owner']}-"):
            for prefix in {"", model.get("prefix", "")}:
                names[_folded(owner + prefix + base + suffix)] = base, suffix
    return names


def _entry(base: str, suffix: str) -> Entry:
    model = copy.deepcopy(_declarations()["models"][base])
    changes = model["suffixes"][suffix] if suffix else {}
    unconfirmed = frozenset([*model.get("open", ()), *changes.pop("open", ())])
    quantization = changes.pop("quantization", model.get("quantization"))
    config = _nested(model["decoder"] | changes, model.get("encoders", {}), model.get("inside"))
    if quantization:
        config["quantization_config"] = {"quant_method": quantization}
    return Entry(
        base=base,
        suffix=suffix,
        owner=model["owner"],
        config=config,
        open=unconfirmed,
        parameters=model["parameters"],
        encoder_parameters=model.get("encoder_parameters"),
        sources={name: _declarations()["sources"][name] for name in model["sources"]},
    )


def _nested(
    decoder: dict[str, Any], encoders: dict[str, Any], inside: dict[str, str] | None
) -> dict[str, Any]:
    """Lay the parts out as the published file does, since trainers' overrides follow that."""
    if inside is None:
        return decoder | encoders
    holder, _, key = inside["key"].rpartition(".")
    parts = {key: decoder, **encoders}
    return {"model_type": inside["model_type"], **({holder: parts} if holder else parts)}
