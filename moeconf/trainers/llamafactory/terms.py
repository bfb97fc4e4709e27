"""LlamaFactory's keys, for an editor."""

from moeconf.readers.reading import File
from moeconf.readers.values import FIELDS
from moeconf.syntax.commands import Command
from moeconf.trainers.common.tables import load_table
from moeconf.trainers.common.vocabulary import Term, Vocabulary, term_of_row
from moeconf.trainers.llamafactory.back_ends import back_end_of
from moeconf.trainers.llamafactory.names import FIELD_OF_KEY, BackEnd


def vocabulary_of(file: File, command: Command | None) -> Vocabulary:
    sections = load_table(__package__).sections
    keys = {key: term_of_row(row, FIELD_OF_KEY.get(key)) for key, row in sections["common"].items()}
    chosen = back_end_of(file, file.document.root)
    of_back_ends: dict[str, Term] = {}
    for back_end in [chosen] if chosen else BackEnd:
        for key, row in sections[back_end.value].items():
            term = term_of_row(row, key if key in FIELDS else None)
            if of_back_ends.get(key, term).default != term.default:  # either of them may run
                term = term._replace(default=...)
            of_back_ends[key] = term
    return Vocabulary(keys=keys | of_back_ends)
