"""The values of a job's fields, with where each came from and which are not known."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from moeconf.classes import MoEConfig
from moeconf.config.catalog import catalog_of
from moeconf.config.declare import Default, Only
from moeconf.config.fields import MLAFields
from moeconf.config.typecheck import Mismatch, admits
from moeconf.config.versions import Minor
from moeconf.diagnostics import Location
from moeconf.readers.spelling import as_override

FIELDS = catalog_of(MoEConfig).fields
LATENT_FIELDS = MLAFields.__dataclass_fields__.keys()


def precision_fields(dtype: str) -> dict[str, Any]:
    """The four fields that state one fact, the precision of training."""
    flags = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    return flags | {"params_dtype": dtype, "pipeline_dtype": dtype}


PRECISION = frozenset(precision_fields("float32"))
CHOICES_OF_TRAINING = frozenset(
    {"hidden_dropout", "attention_dropout", "init_method_std", "mtp_num_layers"}
    | {"moe_aux_loss_coeff", "moe_router_load_balancing_type"}
)
"""A job may differ from its model in these, and still load its weights."""


class Place(NamedTuple):
    """Where a field's value came from."""

    location: Location | None
    spelling: str | None = None
    """What the user wrote there, if the field's name alone would not lead them to it."""
    by_default: bool = False
    """The value is the format's own default, which nobody should be warned about."""


def takes(field: str, value: Any) -> bool:
    return admits(FIELDS[field].shape, value)


def _unquoted_number(field: Any, value: Any) -> Any:
    """Readers compare sizes before the type check runs, and "1" must be 1 to them too."""
    if isinstance(value, str) and value[:1].isdigit() and field in FIELDS:
        with contextlib.suppress(Mismatch):
            return FIELDS[field].shape.check(value)
    return value


class FieldValues:
    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self.places: dict[Any, Place] = {}
        self.open: dict[str, Any] = {}
        """Fields that a trainer fills in where `values` lacks them, each with the value to build a
        config with, or with `...` for its default."""
        self.spoiled: set[str] = set()
        """Fields that could not be read, which a finding has already said."""
        self.implied: set[str] = set()
        """Fields that the reader worked out, and that the user did not name."""

    def set(self, field: str, value: Any, place: Place | None = None) -> None:
        self.values[field] = _unquoted_number(field, value)
        self.spoiled.discard(field)
        self.implied.discard(field)
        if place is None:
            self.places.pop(field, None)
        else:
            self.places[field] = place

    def override(self, overrides: Mapping[Any, Any]) -> None:
        for field, value in overrides.items():
            self.set(field, value, Place(None, f"overridden: {as_override(field, value)}"))

    def leave_open(self, fields: Iterable[str]) -> None:
        self.open = dict.fromkeys(fields, ...) | self.open

    def spoil(self, field: str) -> None:
        self.values.pop(field, None)
        self.spoiled.add(field)

    def defaulted(self) -> frozenset[str]:
        return frozenset(name for name, place in self.places.items() if place.by_default)

    def adapt_to(self, minor: Minor) -> None:
        """Put the values that the user did not write in the terms of one release."""
        defaulted = self.defaulted()
        for name in (self.implied | defaulted) & FIELDS.keys() & self.values.keys():
            field, value = FIELDS[name], self.values[name]
            if minor not in field.span:
                unset = [field.default, *(other.value for other in field.all_of(Default))]
                if name in defaulted or value in unset:
                    del self.values[name]
                continue
            for only in field.all_of(Only):
                if only.formerly and value == only.choices[0] and not field.exists(value, minor):
                    self.values[name] = only.formerly

    def settle_precision(self, stated: Mapping[Any, Any]) -> None:
        """Make the precision fields that are not `stated` agree with those that are."""
        if stated.get("fp16") is True or stated.get("bf16") is True:
            dtype = "bfloat16" if stated.get("bf16") is True else "float16"
        elif stated.get("params_dtype") in ("bfloat16", "float16", "float32"):
            dtype = stated["params_dtype"]
        elif any(stated.get(flag) is False and self._uses(flag) for flag in ("bf16", "fp16")):
            dtype = "float32"
        else:
            return
        for field, value in precision_fields(dtype).items():
            if field not in stated and field not in self.spoiled:
                self.set(field, value)

    def _uses(self, flag: str) -> bool:
        return self.values.get("params_dtype") == {"bf16": "bfloat16", "fp16": "float16"}[flag]
