"""The plain uses of `grep`, `sed` and other filters. What passes through keeps its places."""

import re
from collections.abc import Callable

from moeconf.syntax.shell.arguments import Arguments, parsed
from moeconf.syntax.shell.arrays import as_scalar
from moeconf.syntax.shell.escapes import AS_IN_C, unescaped
from moeconf.syntax.shell.expansion import Expander
from moeconf.syntax.shell.patterns import without_classes
from moeconf.syntax.shell.regexes import Regex
from moeconf.syntax.shell.sed import Sed
from moeconf.syntax.shell.state import EXPORTED
from moeconf.syntax.shell.utilities import Utility
from moeconf.syntax.shell.values import (
    NEWLINE,
    NotKnown,
    Piece,
    Status,
    Text,
    Value,
    joined,
    known,
    lines_of,
    literal,
    matches_in,
    rewritten,
    searchable,
    text_of,
    unknown,
    without,
)
from moeconf.syntax.shell.variables import cause_of

_AWK_PRINT = re.compile(r"\s*\{\s*print\s*(\$?NF|\$\d{1,3})\s*;?\s*\}\s*")


def _input(shell: Expander, paths: list[Value]) -> Value:
    texts = [
        shell.streams.read_all() if searchable(path) == "-" else shell.files.read(path)
        for path in paths or [literal("-")]
    ]
    return tuple(piece for text in texts for piece in text)


def _lines(shell: Expander, paths: list[Value]) -> list[Value]:
    """Without their line breaks. With several files, most filters print the names too."""
    if len(paths) > 1:
        raise NotKnown
    text = _input(shell, paths)
    shell.spend(known(text).count("\n") / 2)
    return [without(line, "\n") for line in lines_of(text)]


def _print(shell: Expander, lines: list[Value]) -> Status:
    shell.streams.write(tuple(piece for line in lines for piece in line + NEWLINE))
    return 0


def _cat(shell: Expander, words: list[Value]) -> Status:
    if not shell.streams.is_heard() and words:
        raise NotKnown  # no file is read only to be shown
    shell.streams.write(_input(shell, parsed(words, mixed=True).operands))
    return 0


def _wc(shell: Expander, words: list[Value]) -> Status:
    given = parsed(words, "lwc", mixed=True)
    if len(given.options) != 1 or len(given.operands) > 1:
        raise NotKnown
    text = known(_input(shell, given.operands))
    counts = {"l": text.count("\n"), "w": len(text.encode().split()), "c": len(text.encode())}
    count = literal(counts[given.options[0][0]], shell.location)
    return _print(shell, [joined([count, *given.operands])])


def _end_of(keep: Callable[[list[Value], str], list[Value]]) -> Utility:
    def run(shell: Expander, words: list[Value]) -> Status:
        if words and re.fullmatch(r"-\d+", searchable(words[0])):
            words = [literal("-n"), Text(words[0]).slice(1), *words[1:]]
        given = parsed(words, valued="n", mixed=True)
        if len(given.operands) > 1 or not re.fullmatch(r"\+?\d{1,9}", given.text("n", "10")):
            raise NotKnown
        text = _input(shell, given.operands)
        known(text)
        shell.streams.write(joined(keep(lines_of(text), given.text("n", "10")), ""))
        return 0

    return run


def _first_lines(lines: list[Value], count: str) -> list[Value]:
    return lines[: int(count)]


def _last_lines(lines: list[Value], count: str) -> list[Value]:
    start = int(count) - 1 if count.startswith("+") else len(lines) - int(count)
    return lines[max(start, 0) :]


def _cut(shell: Expander, words: list[Value]) -> Status:
    given = parsed(words, valued="dfc", mixed=True)
    delimiter = given.text("d", "\t")
    span = re.fullmatch(r"([1-9]\d{0,5})?(-)?([1-9]\d{0,5})?", given.text("f", given.text("c", "")))
    if not span or not (span[1] or span[3]) or len(delimiter) != 1:
        raise NotKnown
    first = int(span[1] or 1) - 1
    last = span[3] if span[2] else span[1]
    end = int(last) if last else None

    def cut(line: Value) -> Value:
        if given.has("c"):
            return Text(line).slice(first, end)
        if delimiter not in text_of(line):
            return line
        return joined(_split(line, delimiter)[first:end], delimiter)

    return _print(shell, list(map(cut, _lines(shell, given.operands))))


def _split(line: Value, delimiter: str) -> list[Value]:
    sign = re.escape(delimiter)
    return matches_in(line, f"(?:^|(?<={sign}))[^{sign}]*+")


def _awk(shell: Expander, words: list[Value]) -> Status:
    """Only `{print $2}`, `{print $NF}` and `{print NF}`."""
    given = parsed(words, valued="F")
    program = _AWK_PRINT.fullmatch(known(given.operands[0])) if given.operands else None
    delimiter = given.text("F", " ")
    if not program or len(delimiter) != 1 or delimiter in "t\\":
        raise NotKnown

    def printed(line: Value) -> Value:
        fields = matches_in(line, r"[^ \t]+") if delimiter == " " else _split(line, delimiter)
        fields = fields if text_of(line) else []
        if program[1] == "NF":
            return literal(len(fields), shell.location)
        number = len(fields) if program[1] == "$NF" else int(program[1][1:])
        return [line, *fields][number] if number <= len(fields) else ()

    return _print(shell, list(map(printed, _lines(shell, given.operands[1:]))))


def _grep(shell: Expander, words: list[Value]) -> Status:
    given = parsed(words, "vqciExFshw", "em", mixed=True)
    patterns = given.values("e") or given.operands[:1]
    paths = given.operands if given.has("e") else given.operands[1:]
    if not patterns:
        raise NotKnown
    regexes = [_grep_pattern(shell, known(pattern), given) for pattern in patterns]
    lines = _lines(shell, paths)
    found = [
        line
        for line in lines
        if any(regex.search(text_of(line)) for regex in regexes) != given.has("v")
    ][: given.number("m", len(lines))]
    if not given.has("q"):
        _print(shell, [literal(len(found), shell.location)] if given.has("c") else found)
    return 0 if found else 1


def _grep_pattern(shell: Expander, pattern: str, given: Arguments) -> Regex:
    extended = given.has("E") or given.has("F")
    if "\n" in pattern or (given.has("w") and not re.fullmatch(r"\w+", pattern)):
        raise NotKnown
    if given.has("F"):
        pattern = re.sub(r"[][\\.*+?^$(){}|]", r"\\\g<0>", pattern)
    if given.has("x"):
        pattern = f"^({pattern})$" if extended else rf"^\({pattern}\)$"
    elif given.has("w"):
        pattern = rf"\b{pattern}\b"
    return Regex(pattern, shell.steps, extended=extended, ignores_case=given.has("i"))


def _sed(shell: Expander, words: list[Value]) -> Status:
    if any(re.match("-[nEr]*i.", searchable(word)) for word in words):  # it keeps a backup
        raise NotKnown
    given = parsed(words, "nEri", "e", mixed=True)
    scripts = given.values("e") or given.operands[:1]
    paths = given.operands if given.has("e") else given.operands[1:]
    if not scripts or len(paths) > 1 or (given.has("i") and not paths):
        raise NotKnown
    sed = Sed(joined(scripts, "\n"), shell.steps, extended=given.has("E") or given.has("r"))
    edited = sed.applied_to(_input(shell, paths), is_quiet=given.has("n"))
    if given.has("i"):
        shell.files.write(shell.files.find(paths[0]), edited)
    else:
        shell.streams.write(edited)
    return 0


def _tr(shell: Expander, words: list[Value]) -> Status:
    given = parsed(words, "ds")
    sets = [_characters(known(unescaped(word, AS_IN_C))) for word in given.operands]
    text = shell.streams.read_all()
    shell.spend(len(known(text)) / 20)
    if len(sets) == 2 and not given.has("d"):
        table = dict(zip(sets[0], sets[1].ljust(len(sets[0]), sets[1][-1]), strict=False))
        text = rewritten(text, f"[{re.escape(sets[0])}]", lambda match: table[match[0]])
    elif len(sets) != 1 or len(given.options) != 1:
        raise NotKnown
    elif given.has("d"):
        text = without(text, f"[{re.escape(sets[0])}]")
    if given.has("s"):
        text = rewritten(text, rf"([{re.escape(sets[-1])}])\1+", lambda match: match[1])
    shell.streams.write(text)
    return 0


def _characters(written: str) -> str:
    """One of the sets of `tr`, spelt out."""

    def spelt_out(span: re.Match[str]) -> str:
        return "".join(map(chr, range(ord(span[1]), ord(span[2]) + 1)))

    is_repeated = re.search(r"\[.\*|\[=|\\", written)
    if is_repeated or not written.isascii() or re.search("alpha|alnum|space|xdigit", written):
        if written != "[:space:]":
            raise NotKnown
        return "\t\n\v\f\r "
    if not (characters := re.sub("(?s)(.)-(.)", spelt_out, without_classes(written))):
        raise NotKnown
    return characters


def _bc(shell: Expander, words: list[Value]) -> Status:
    """Only whole numbers, which bc divides as the shell does."""
    expression = shell.streams.read_all()
    text = known(expression)
    is_plain = re.fullmatch(r"[-+*/%()\d ]{1,60}\n", text)
    if (
        words
        or not is_plain
        or re.search(r"\b0\d|[-+*]{2}", text)
        or len(re.findall(r"\d", text)) > 18
    ):
        raise NotKnown
    return _print(shell, [literal(shell.calculate(expression), shell.location)])


def _envsubst(shell: Expander, words: list[Value]) -> Status:
    text = Text(shell.streams.read_all())
    if words:
        raise NotKnown
    pieces: list[Piece] = []
    start = 0
    for match in re.finditer(r"\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))", text.text):
        name = match[1] or match[2]
        is_passed = shell.state.has(name, EXPORTED) or name not in shell.state.variables
        value = as_scalar(shell.get(name)) if is_passed else None
        if value is None:
            value = unknown(match[0], text.locate(match.start()), (cause_of(name),))
        pieces += text.slice(start, match.start()) + value
        start = match.end()
    shell.streams.write((*pieces, *text.slice(start)))
    return 0


FILTERS: dict[str, Utility] = {
    "cat": _cat,
    "wc": _wc,
    "head": _end_of(_first_lines),
    "tail": _end_of(_last_lines),
    "cut": _cut,
    "awk": _awk,
    "grep": _grep,
    "egrep": lambda shell, words: _grep(shell, [literal("-E"), *words]),
    "sed": _sed,
    "tr": _tr,
    "bc": _bc,
    "envsubst": _envsubst,
}
