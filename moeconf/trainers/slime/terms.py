"""slime's flags, for an editor."""

from moeconf.readers.reading import File
from moeconf.syntax.commands import Command
from moeconf.trainers.common.vocabulary import Vocabulary, term_of_option
from moeconf.trainers.slime.table import OF_FORKS, declared, megatron_defaults


def vocabulary_of(file: File, command: Command | None) -> Vocabulary:
    flags = {name: term_of_option(row) for name, row in declared().items() if name not in OF_FORKS}
    return Vocabulary(flags, megatron_defaults=megatron_defaults())
