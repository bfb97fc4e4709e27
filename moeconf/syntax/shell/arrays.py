"""Indexed and associative arrays, of which a stretch may be unknown."""

from moeconf.syntax.shell.values import (
    HOLE,
    Piece,
    Value,
    causes_of,
    is_stretch,
    literal,
    may_split,
    searchable,
)

Array = dict[int | str, Value]
"""Never changed in place, because the two sides of an unknown branch share it."""
Binding = Value | Array | None
"""None once the script has unset the variable."""
_BUCKETS = 1024


def as_array(binding: Binding) -> Array:
    """A variable of which nothing is known may be an array too."""
    if binding is None:
        return {}
    if isinstance(binding, dict):
        return binding
    if searchable(binding) == HOLE and any(piece.splits == "unquoted" for piece in binding):
        return {0: as_stretch(binding)}
    return {0: binding}


def as_scalar(binding: Binding) -> Value | None:
    return element(binding, 0) if isinstance(binding, dict) else binding


def as_stretch(value: Value) -> Value:
    return tuple(piece._replace(splits="always") if piece.unknown else piece for piece in value)


def as_single(value: Value) -> Value:
    return tuple(p._replace(splits="unquoted") if p.splits == "always" else p for p in value)


def element(array: Array, key: int | str) -> Value | None:
    """Behind an unknown stretch, no position is known."""
    if isinstance(key, str):
        return array.get(key, as_single(array[HOLE]) if HOLE in array else None)
    for index, value in array.items():
        if is_stretch(value) and not (isinstance(index, int) and index > key):
            return (Piece("${...}", None, causes_of(value), "unquoted"),)
        if index == key:
            return value
    return None


def next_index(array: Array) -> int:
    last = next(reversed(array), -1)
    return last + 1 if isinstance(last, int) else len(array)


def count(array: Array) -> Value:
    if causes := causes_of(*filter(may_split, array.values())):
        return (Piece("$#", None, causes, is_filled=True),)
    return literal(len(array))


def in_bash_order(array: Array) -> Array:
    """Bash lists an associative array by its hash table's buckets, the newest of each first."""
    newest_first = reversed(array.items())
    return dict(sorted(newest_first, key=lambda item: _bucket(str(item[0]))))


def _bucket(key: str) -> int:
    """By the 32-bit FNV-1 hash."""
    code = 2166136261
    for byte in key.encode(errors="replace"):
        code = (code * 16777619 % 2**32) ^ byte
    return code % _BUCKETS
