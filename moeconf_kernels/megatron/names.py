"""How Megatron's two kinds of experts name and order what they hold.

The sequential experts list one expert after the other: `local_experts.0.linear_fc1.weight`. The
grouped ones list fc1 of all experts, and then fc2: `linear_fc1.weight0`.
"""

import functools
import re
from typing import Any, NamedTuple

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


@functools.cache
def numbered(kind: str, count: int) -> list[str]:
    """A grouped linear layer's weights or biases."""
    return [f"{kind}{expert}" for expert in range(count)]


def rename_to_grouped(_: object, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook that lets the grouped experts load a plain state dict of the sequential ones."""
    for key, name in _parsed_keys(state, prefix):
        if name.is_sequential:
            value = state.pop(key)
            if name.kind != "_extra_state":
                state[f"{prefix}{name.linear}.{name.kind}{name.expert}"] = value
            state.setdefault(f"{prefix}{name.linear}._extra_state", None)


def rename_to_sequential(_: object, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """The reverse, which opens what moeconf 0.2.0 saved under a sequential spec."""
    for key, name in _parsed_keys(state, prefix):
        if not name.is_sequential:
            linear = f"{prefix}local_experts.{name.expert}.{name.linear}"
            state[f"{linear}.{name.kind}"] = state.pop(key)
            state.setdefault(f"{linear}._extra_state", None)
            state.pop(f"{prefix}{name.linear}._extra_state", None)


def _parsed_keys(state: dict[str, Any], prefix: str) -> list[tuple[str, Name]]:
    keys = [key for key in state if key.startswith(prefix)]
    return [(key, name) for key in keys if (name := parse(key.removeprefix(prefix)))]
