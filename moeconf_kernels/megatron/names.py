"""How Megatron's two kinds of experts name and order what they hold.

The sequential experts list one expert after the other: `local_experts.0.linear_fc1.weight`. The
grouped ones list fc1 of all experts, and then fc2: `linear_fc1.weight0`.
"""

import re
from typing import NamedTuple

_SEQUENTIAL = re.compile(
    r"local_experts\.(?P<expert>\d+)\.(?P<linear>linear_fc[12])\.(?P<kind>weight|bias|_extra_state)"
)
_GROUPED = re.compile(r"(?P<linear>linear_fc[12])\.(?P<kind>weight|bias)(?P<expert>\d+)")


class Name(NamedTuple):
    expert: int
    linear: str
    kind: str
    is_sequential: bool

    def place_in_other_order(self) -> tuple[object, ...]:
        """A key that sorts the parameters as the other kind of experts lists them."""
        is_bias = self.kind == "bias"
        if self.is_sequential:
            return self.linear, self.expert, is_bias
        return self.expert, self.linear, is_bias


def parse(text: str) -> Name | None:
    """`text` is a key of the experts' own state dict."""
    for pattern in _SEQUENTIAL, _GROUPED:
        if match := pattern.fullmatch(text):
            expert = int(match["expert"])
            return Name(expert, match["linear"], match["kind"], pattern is _SEQUENTIAL)
    return None
