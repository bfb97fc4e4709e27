"""ms-swift's options, for an editor."""

from moeconf.readers.reading import File
from moeconf.syntax.commands import Command
from moeconf.trainers.common.vocabulary import Vocabulary, term_of_option
from moeconf.trainers.swift.stages import stage_of
from moeconf.trainers.swift.table import FIELD_OF, SWIFT, declared


def vocabulary_of(file: File, command: Command | None) -> Vocabulary:
    if command:
        stage = stage_of(command) or "sft"
    else:
        stage = "rlhf" if "rlhf_type" in file.document.root else "sft"
    version = SWIFT.version(file)
    release = version.recorded if version else None
    terms = {
        name: term_of_option(option, FIELD_OF.get(name))
        for name, option in declared(stage, release).items()
        if not name.startswith("_")
    }
    if command:
        return Vocabulary({f"--{name}": term for name, term in terms.items()}, version=release)
    return Vocabulary(keys=terms, version=release)
