"""A row in the table of a trainer that parses its command line with argparse."""

from typing import Any, Literal, NamedTuple


class Declared(NamedTuple):
    """What the trainer's parser declares for one option."""

    kind: Literal["int", "float", "bool", "text", "json", "other"] | None = None
    """The kind of its values. None for a switch, which takes none."""
    default: Any = None
    nargs: str | int | None = None
    """As in argparse: "+" for one value or more, "?" for one or none."""
    const: Any = None
    """What it sets when no value follows it."""
    choices: list[Any] | None = None
    dest: str | None = None
    """The setting that it gives a value to, where that has another name."""
    required: bool | None = None
