"""The form in which a model family is declared."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class ModelFamily(NamedTuple):
    parts: tuple[Callable[[Any], None], ...] = ()
    """Each reads one trait of the model from its `ModelKeys`."""
    defaults: Mapping[str, Any] = {}
    """What transformers takes for absent keys. Some keys are read only if they are listed here."""
    fields: Mapping[str, Any] = {}
    """What the family's modelling code does, whatever the file says."""
    spellings: Mapping[str, str] = {}
    """The family's own names, joined by spaces, for keys that the parts ask for."""
    inexpressible: tuple[str, ...] = ()
    """What every model of the family does, and Megatron's config cannot say."""

    def having(
        self,
        *parts: Callable[[Any], None],
        fields: Mapping[str, Any] = {},
        spellings: Mapping[str, str] = {},
        inexpressible: str | None = None,
        **defaults: Any,
    ) -> "ModelFamily":
        """A relative with these traits besides. Other keywords are defaults."""
        return ModelFamily(
            self.parts + parts,
            {**self.defaults, **defaults},
            {**self.fields, **fields},
            {**self.spellings, **spellings},
            (*self.inexpressible, *filter(None, [inexpressible])),
        )
