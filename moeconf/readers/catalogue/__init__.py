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
_MODEL_HEADING = re.compile(r"^  (\w[\w.-]*):", re.MULTILINE)
_ANCHOR, _ALIAS = re.compile(r"&(\w+)"), re.compile(r"[\s\[]\*(\w+)")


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
    candidates = [base for base in _model_texts() if _folded(base) in wanted]
    found = _names(candidates).get(wanted)
    return _entry(*found) if found else None


def entries() -> list[Entry]:
    """Every model, followed by its variants."""
    return [_entry(base, suffix) for base, suffix in _variants(_model_texts())]


def _last_part(path: str) -> str:
    path = re.sub(r"[/\\]+", "/", path.strip()).removesuffix("/.").rstrip("/")
    if cached := _CACHED_REPOSITORY.search(path):
        return cached["name"]
    return path.rpartition("/")[2]


def _folded(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.lower())


@functools.cache
def _sections() -> tuple[str, str]:
    """The text of the sources, and that of the models."""
    with open(_DECLARATIONS, encoding="utf-8") as file:
        sources, _, models = file.read().partition("\nmodels:\n")
    return sources, models


@functools.cache
def _model_texts() -> dict[str, str]:
    """Each model's own lines. To parse them all would take a tenth of a check's time."""
    _, *parts = _MODEL_HEADING.split(_sections()[1])
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _with_those_it_copies(base: str) -> set[str]:
    """A model, and those that declare the anchors to which it refers."""
    owners = {_owners_of_anchors()[anchor] for anchor in _ALIAS.findall(_model_texts()[base])}
    return {base}.union(*map(_with_those_it_copies, owners - {base}))


@functools.cache
def _owners_of_anchors() -> dict[str, str]:
    texts = _model_texts()
    return {anchor: base for base in texts for anchor in _ANCHOR.findall(texts[base])}


def _parsed(text: str) -> dict[str, Any]:
    values: dict[str, Any] = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return values


@functools.cache
def _model(base: str) -> dict[str, Any]:
    needed = _with_those_it_copies(base)
    texts = (f"{name}:{text}" for name, text in _model_texts().items() if name in needed)
    model: dict[str, Any] = _parsed("".join(texts))[base]
    return model


@functools.cache
def _sources() -> dict[str, str]:
    sources: dict[str, str] = _parsed(_sections()[0])["sources"]
    return sources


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
