"""Errors that name the tensor at fault."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


def require_format(subject: str, found: str, asked: str) -> None:
    if found != asked:
        raise ValueError(
            f"{subject} is already in {found}, and packing it in {asked} would round it a second "
            f'time. Pass FrozenExpertsConfig("{found}"), which keeps its bits, or load the '
            "model's bfloat16 checkpoint."
        )


@contextmanager
def naming(tensor: str) -> Iterator[None]:
    """Say which tensor an error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{tensor}: {error}") from None


def check_shape(name: str, found: Iterable[int], expected: tuple[int, ...]) -> None:
    if tuple(found) != expected:
        raise ValueError(
            f"{name} has shape {tuple(found)} in the checkpoint, but the model needs {expected}"
        )
