"""Megatron Bridge's keys and the options of its programs, for an editor."""

from moeconf.readers.reading import File
from moeconf.syntax.commands import Command
from moeconf.trainers.bridge import tables
from moeconf.trainers.bridge.paths import field_at
from moeconf.trainers.bridge.programs import Program, program_of
from moeconf.trainers.common.vocabulary import Vocabulary, term_of_option, term_of_row


def vocabulary_of(file: File, command: Command | None) -> Vocabulary:
    """The keys have no defaults here, since the recipe and the model replace those."""
    keys = {
        key: term_of_row(row, field_at(key))._replace(default=..., is_required=False)
        for key, row in tables.KEYS.items()
    }
    program = program_of(command) if command else None
    if program is None:
        return Vocabulary(keys=keys)
    options = tables.options_of(program.value)
    if program is not Program.PERFORMANCE:  # the launchers hand on what they do not know
        options = tables.options_of(Program.RECIPE.value) | options
    flags = {
        name: term_of_option(option, field_at(f"model.{option.dest or name[2:].replace('-', '_')}"))
        for name, option in options.items()
    }
    return Vocabulary(flags, keys)
