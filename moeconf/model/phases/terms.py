"""The pieces of which a phase's memory is the sum, and the levels at which they are priced."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from moeconf.model.phases import Part, Unmodelled

Level = Literal["certain", "low", "stated", "high"]
"""`stated` takes the job at its word, and is what `explain` shows. `low` and `high` are the ends of
the range that the unknowns leave. `certain` is `low` without the lengths that are only caps, and
with half of each term that no measurement stands behind."""


class Term(NamedTuple):
    part: Part
    name: str
    size: float
    measured: bool = True
    reserved: bool = False
    """Another process or a pool has set it aside, so torch's allocator adds nothing to it."""


def total(terms: Iterable[Term]) -> float:
    return sum(term.size for term in terms)


def at_level(terms: list[Term], unmodelled: Iterable[Unmodelled], level: Level) -> list[Term]:
    """The terms at one end of their range. What has no upper bound is left out of `high`."""
    if level == "stated":
        return terms
    if level == "high":
        added = (Term("transient", each.name, most_added(each, terms)) for each in unmodelled)
        return [*terms, *added]
    for each in unmodelled:
        if each.less:
            terms = [_scaled(t, 1 - each.less) if t.part in each.parts else t for t in terms]
    if level == "certain":
        terms = [term if term.measured else _scaled(term, 0.5) for term in terms]
    return terms


def most_added(unmodelled: Unmodelled, terms: list[Term]) -> float:
    fixed = unmodelled.adds if is_bounded(unmodelled) else 0
    return fixed + unmodelled.more * total(t for t in terms if t.part in unmodelled.parts)


def is_bounded(unmodelled: Unmodelled) -> bool:
    return unmodelled.adds < float("inf")


def largest_first(terms: Iterable[Term]) -> dict[tuple[Part, str], int]:
    """The size of each part and name that has one."""
    sizes: dict[tuple[Part, str], float] = {}
    for term in terms:
        sizes[term.part, term.name] = sizes.get((term.part, term.name), 0) + term.size
    ordered = sorted(sizes, key=lambda key: -sizes[key])
    return {key: int(sizes[key]) for key in ordered if sizes[key] >= 1}


def _scaled(term: Term, factor: float) -> Term:
    return term._replace(size=term.size * factor)
