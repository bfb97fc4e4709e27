"""What is left of two states after a branch whose outcome is unknown."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping

from moeconf.syntax.commands import Cause, Causes
from moeconf.syntax.shell.arrays import Array, Binding, as_array
from moeconf.syntax.shell.state import (
    ASSOCIATIVE,
    EXPORTED,
    MAYBE_EXPORTED,
    REFERENCE,
    UNSURE,
    Call,
    Contents,
    Either,
    Hidden,
    State,
)
from moeconf.syntax.shell.values import (
    HOLE,
    Piece,
    Text,
    Value,
    causes_of,
    is_filled,
    is_stretch,
    literal,
    location_of,
    may_split,
    searchable,
    together,
    unknown,
    unknown_word,
    unknown_words,
)

_FLAG = re.compile(r"(?<!\S)--[\w-]+")
_LAST_FLAG = re.compile(r"(?<!\S)--[\w-]+(\s+[^-\s]\S*)*\s*\Z")
_LONGEST_SETTING = 500


def merged(one: State, other: State, causes: Causes, inherited: Callable[[str], Binding]) -> State:
    """What is sure whichever of the two states holds. `inherited` gives the first values."""
    state = one.copy()
    for name in _differing(one.variables, other.variables):
        ours, theirs = (
            side.variables[name] if name in side.variables else inherited(name)
            for side in (one, other)
        )
        state.variables[name] = _common_binding(name, ours, theirs, causes)
    for name in _differing(one.attributes, other.attributes):
        sides = one.attributes.get(name, ""), other.attributes.get(name, "")
        state.attributes[name] = _common_attributes(*sides)
    for key in _differing(one.files, other.files):
        state.files[key] = _common_contents(one.files.get(key), other.files.get(key), causes)
    if one.arguments != other.arguments:
        lists: list[Array] = [dict(enumerate(side.arguments)) for side in (one, other)]
        state.arguments = tuple(_common_elements("$@", lists[0], lists[1], causes).values())
    if one.calls is not other.calls:
        pairs = zip(one.calls, other.calls, strict=False)
        state.calls = tuple(_common_call(ours, theirs, causes) for ours, theirs in pairs)
    _merge_folders(state, other, causes)
    _merge_definitions(state, other, causes)
    state.status = one.status if one.status == other.status else causes
    state.unread_files = together(one.unread_files + other.unread_files)
    state.unread_code = together(one.unread_code + other.unread_code)
    return state


def _differing(one: Mapping[str, object], other: Mapping[str, object]) -> list[str]:
    if one is other:
        return []
    changed = [name for name, entry in one.items() if other.get(name, ...) is not entry]
    return changed + [name for name in other if name not in one]


def _merge_folders(state: State, other: State, causes: Causes) -> None:
    if state.folder != other.folder:
        state.folder = unknown_word("$PWD", None, causes)
    if state.earlier_folders != other.earlier_folders:
        depth = max(len(state.earlier_folders), len(other.earlier_folders))
        state.earlier_folders = (unknown_word("$PWD", None, causes),) * depth


def _merge_definitions(state: State, other: State, causes: Causes) -> None:
    for name in _differing(state.functions, other.functions):
        either = Either(causes, state.functions.get(name), other.functions.get(name))
        state.functions = {**state.functions, name: either}
    for name in _differing(state.options, other.options):
        if state.options.get(name, False) != other.options.get(name, False):
            state.options = {**state.options, name: causes}
    state.exported_functions |= other.exported_functions
    state.aliases += tuple(alias for alias in other.aliases if alias not in state.aliases)
    state.traps += tuple(trap for trap in other.traps if trap not in state.traps)


def _common_attributes(one: str, other: str) -> str:
    common, disputed = {*one} & {*other}, {*one} ^ {*other}
    common |= disputed & {ASSOCIATIVE, REFERENCE}
    if disputed & {EXPORTED, MAYBE_EXPORTED}:
        common.add(MAYBE_EXPORTED)
    if disputed - {ASSOCIATIVE, EXPORTED, MAYBE_EXPORTED}:
        common.add(UNSURE)
    return "".join(sorted(common))


def _common_call(one: Call, other: Call, causes: Causes) -> Call:
    """Where only one way made a variable local, nobody knows what it holds after the return."""
    hidden = {**other.hidden, **one.hidden}
    for name, before in hidden.items():
        if one.hidden.get(name) != other.hidden.get(name):
            value = unknown(f"${name}", None, _blamed(name, causes))
            hidden[name] = Hidden(True, value, before.attributes)
    return one._replace(hidden=hidden)


def _common_contents(one: Contents | None, other: Contents | None, causes: Causes) -> Contents:
    if one == other and one:
        return one
    if one and other and one.text is not None and other.text is not None:
        text = common_text("", one.text, other.text, causes)
        if one.is_appended == other.is_appended:
            return Contents(text, one.is_appended, min(one.since, other.since))
    return Contents(unknown("$(...)", None, causes), is_appended=True)


def _common_binding(name: str, one: Binding, other: Binding, causes: Causes) -> Binding:
    if not isinstance(one, dict) and not isinstance(other, dict):
        if one is None and other is None:
            return None
        if (one is None or other is None) and not searchable(one or other or ()):
            return (Piece(f"${name}", None, _blamed(name, causes), "unquoted", among=()),)
        return common_text(name, one or (), other or (), causes)
    ours, theirs = as_array(one), as_array(other)
    if not any(isinstance(key, str) for key in (*ours, *theirs)):
        return _common_elements(f"${{{name}[@]}}", ours, theirs, causes)
    shared = [key for key in ours if key in theirs and key != HOLE]
    array = {key: common_text(name, ours[key], theirs[key], causes) for key in shared}
    if len(shared) < max(len(ours), len(theirs)):
        array[HOLE] = unknown_words(f"${{{name}[@]}}", None, causes)
    return array


def _same(one: Value, other: Value) -> bool:
    if one is other:
        return True
    return searchable(one) == searchable(other) and _unknowns(one) == _unknowns(other)


def _unknowns(value: Value) -> list[object]:
    return [(p.unknown, p.splits, p.among, p.is_filled) for p in value if p.unknown]


def _common_elements(written: str, one: Array, other: Array, causes: Causes) -> Array:
    common: Array = {}
    for (key, ours), (other_key, theirs) in zip(one.items(), other.items(), strict=False):
        if key != other_key:
            break
        if _same(ours, theirs):
            common[key] = ours
        elif len(one) == len(other) and _is_one_value(ours) and _is_one_value(theirs):
            common[key] = (Piece(written, location_of(ours), _with(causes, ours, theirs)),)
        else:
            break
    if len(common) == len(one) == len(other):
        return common
    rests = [list(side.values())[len(common) :] for side in (one, other)]
    # A flag whose value differs joins the stretch, which would else be taken for that value.
    ends_with_flag = _FLAG.fullmatch(searchable(next(reversed(common.values()), ())))
    if ends_with_flag and any(rest and _is_one_value(rest[0]) for rest in rests):
        rests[0].insert(0, common.popitem()[1])
    rest = rests[0] + rests[1]
    stretch = Piece(written, location_of(rest[0]), _with(causes, *rest), "always", _flags_in(rests))
    index = next(reversed(common), -1)
    assert isinstance(index, int)
    return common | {index + 1: (stretch,)}


def _is_one_value(value: Value) -> bool:
    return not may_split(value) and re.fullmatch(r"[^-\s]\S*", searchable(value)) is not None


def _with(causes: Causes, *values: Value) -> Causes:
    return together(causes + causes_of(*values))


def _blamed(name: str, causes: Causes) -> Causes:
    """Where no input of the script decides, the user can give the variable itself."""
    if name and any(cause.kind in ("unmodelled", "file") for cause in causes):
        return (Cause("computed", name),)
    return causes


def common_text(name: str, one: Value, other: Value, causes: Causes) -> Value:
    """Words that both sides start with stay known, as after `OPTIONS="$OPTIONS --more"`."""
    if _same(one, other):
        return one
    start, ours, theirs = _common_words(one, other)
    is_one_word = not start and _is_plain_word(ours) and _is_plain_word(theirs)
    rest = Piece(
        f"${name or '(...)'}",
        location_of(ours or theirs),
        _with(causes if start else _blamed(name, causes), ours, theirs),
        "never" if is_one_word else "unquoted",
        _flags_in([[ours], [theirs]]),
        is_filled(ours) and is_filled(theirs),
    )
    return (*start, rest)


def _is_plain_word(value: Value) -> bool:
    words = searchable(value).split()
    return len(words) == 1 and words[0][0] not in ("-", HOLE)


def _common_words(one: Value, other: Value) -> tuple[Value, Value, Value]:
    """The whole words that both start with, and the rest of each."""
    alike = (_same((mine,), (yours,)) for mine, yours in zip(one, other, strict=False))
    shared = len(list(itertools.takewhile(bool, alike)))
    start, ours, theirs = one[:shared], one[shared:], other[shared:]
    text, rests = searchable(start), [searchable(ours), searchable(theirs)]
    if not text:
        return (), one, other
    if not text[-1].isspace():
        if any(rest and not rest[0].isspace() for rest in rests):
            return (), one, other
        start += literal(" ")
    starts_with_value = any(re.match(r"\s*[^-\s]", rest) for rest in rests)
    flag = _LAST_FLAG.search(text, max(len(text) - _LONGEST_SETTING, 0))
    if starts_with_value and flag and not flag[1]:
        whole = Text(start)
        setting = whole.slice(flag.start())
        return whole.slice(0, flag.start()), setting + ours, setting + theirs
    return start, ours, theirs


def _flags_in(sides: Iterable[list[Value]]) -> tuple[str, ...] | None:
    """None if there may be others. An unknown that follows a flag is taken for its value."""
    flags: list[str] = []
    for side in sides:
        follows_a_flag = False
        for piece in itertools.chain(*side):
            is_value = follows_a_flag and not is_stretch((piece,))
            if piece.unknown and piece.among is None and not is_value:
                return None
            found = (piece.among or ()) if piece.unknown else _FLAG.findall(piece.text)
            follows_a_flag = follows_a_flag or bool(found)
            flags += found
    return tuple(dict.fromkeys(flags))
