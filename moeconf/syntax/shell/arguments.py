"""The options of builtins and utilities. One that is not listed is not followed."""

from typing import NamedTuple

from moeconf.syntax.shell.values import HOLE, NotKnown, Text, Value, causes_of, known, searchable


class Arguments(NamedTuple):
    options: list[tuple[str, Value]]
    operands: list[Value]

    def has(self, letter: str) -> bool:
        return any(name == letter for name, _ in self.options)

    def values(self, letter: str) -> list[Value]:
        return [value for name, value in self.options if name == letter]

    def text(self, letter: str, default: str) -> str:
        values = self.values(letter)
        return known(values[-1]) if values else default

    def number(self, letter: str, default: int) -> int:
        text = self.text(letter, str(default))
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise NotKnown
        return int(text)


def parsed(
    words: list[Value], switches: str = "", valued: str = "", mixed: bool = False
) -> Arguments:
    """With `mixed`, options may follow operands, as those of GNU's programs may."""
    options: list[tuple[str, Value]] = []
    operands: list[Value] = []
    remaining = iter(words)
    for word in remaining:
        text = searchable(word)
        if text == "--":
            operands += remaining
        elif text == "-" or not text.startswith("-"):
            operands += [word] if mixed else [word, *remaining]
        else:
            for position, letter in enumerate(text[1:], 2):
                if letter == HOLE:
                    raise NotKnown(causes_of(word))
                if letter not in switches + valued:
                    raise NotKnown
                if letter in switches:
                    options.append((letter, ()))
                    continue
                value = Text(word).slice(position) if text[position:] else next(remaining, None)
                if value is None:
                    raise NotKnown
                options.append((letter, value))
                break
    return Arguments(options, operands)
