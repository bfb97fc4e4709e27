"""The public models that moeconf knows by name. models.yaml declares them."""

import copy
import functools
import os
import re
from collections.abc import Iterable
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
    wanted = _folded(_last_part(name))
    candidates = [base for base in _model_nodes() if _folded(base) in wanted]
    found = _names(candidates).get(wanted)
    return _entry(*found) if found else None


def entries() -> list[Entry]:
    """Every model, followed by its variants."""
    return [_entry(base, suffix) for base, suffix in _variants(_model_nodes())]


def _last_part(path: str) -> str:
    path = re.sub(r"[/\\]+", "/", path.strip()).removesuffix("/.").rstrip("/")
    if cached := _CACHED_REPOSITORY.search(path):
        return cached["name"]
    return path.rpartition("/")[2]


def _folded(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.lower())


@functools.cache
def _sections() -> dict[str, yaml.Node]:
    """Building every model's values would take longer than the rest of a check of one."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    with open(_DECLARATIONS, "rb") as file:
        root = yaml.compose(file, loader)
    assert root, "the catalogue is empty"
    return _children(root)


def _children(mapping: yaml.Node) -> dict[str, yaml.Node]:
    return {key.value: node for key, node in mapping.value}


def _built(node: yaml.Node) -> dict[str, Any]:
    values: dict[str, Any] = yaml.constructor.SafeConstructor().construct_document(node)
    return values


def _model_nodes() -> dict[str, yaml.Node]:
    return _children(_sections()["models"])


@functools.cache
def _model(base: str) -> dict[str, Any]:
    return _built(_model_nodes()[base])


@functools.cache
def _sources() -> dict[str, str]:
    return _built(_sections()["sources"])


def _variants(bases: Iterable[str]) -> list[tuple[str, str]]:
    return [(base, end) for base in bases for end in ("", *_model(base).get("suffixes", ()))]


def _names(bases: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Each folded name, also as download tools write it, with the owner in front."""
    names = {}
    for base, suffix in _variants(bases):
        model = _model(base)
        for owner in ("", f"{model['owner']}-"):
            for prefix in {"", model.get("prefix", "")}:
                names[_folded(owner + prefix + base + suffix)] = base, suffix
    return names


def _entry(base: str, suffix: str) -> Entry:
    model = copy.deepcopy(_model(base))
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
        sources={name: _sources()[name] for name in model["sources"]},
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
