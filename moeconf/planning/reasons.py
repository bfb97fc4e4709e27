"""Why the search rejects a layout. As text, each is a key of the plan's `rejected`."""

import enum
from typing import NamedTuple

from moeconf.rules import all_rules
from moeconf.rules.reference import title


class Misfit(enum.Enum):
    """What the search sees for itself, without a rule."""

    GPUS = "the sizes do not tile the GPUs"
    BATCH = "the global batch does not split over the data-parallel ranks"
    SCHEDULE = "the micro-batches do not fill the interleaved schedule"
    NO_PLACE = "the file has no place for a setting of the layout"
    MEMORY = "does not fit in memory"

    def __str__(self) -> str:
        return self.value


class BrokenRule(NamedTuple):
    code: str

    def __str__(self) -> str:
        return f"{self.code} {title(all_rules()[self.code])}"


Reason = Misfit | BrokenRule
