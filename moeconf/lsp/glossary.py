"""The flags and keys that one document may have: its trainers', and those of its Megatron."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.checking import Checked
from moeconf.classes import MoEConfig
from moeconf.config.catalog import Field
from moeconf.flags.table import RENAMED, Flag
from moeconf.lsp.meanings import MEANINGS
from moeconf.readers import flat, megatron
from moeconf.readers.reading import File
from moeconf.releases import Release, release
from moeconf.syntax.commands import Command, Word, is_mapping, is_script, without_comments
from moeconf.syntax.document import Document
from moeconf.syntax.hydra.defaults import compose
from moeconf.syntax.loader import Loader
from moeconf.syntax.scalars import yaml_text
from moeconf.syntax.source import Source
from moeconf.trainers import built_in_configs, executables, trainers
from moeconf.trainers.common.record import Trainer
from moeconf.trainers.common.vocabulary import Term, Vocabulary

_MOST_GUESSES = 20


class Entry(NamedTuple):
    term: Term
    owner: str
    """Whose it is, with the release."""
    field: Field | None
    doc: str
    """The field's, looked up here since that parses source."""


class Glossary(NamedTuple):
    flags: Mapping[str, Entry]
    keys: Mapping[str, Entry]
    is_guessed: bool = False
    """No job could be read, so it goes by the looks of the text."""


def glossary_of(checked: Checked) -> Glossary | None:
    source = checked.sources.get(checked.path)
    if source is None:
        return None
    if not (checked.opened and checked.jobs):
        return _guessed(source, checked)._replace(is_guessed=True)
    file, judged_by = checked.opened.file, release(checked.megatron)
    if isinstance(file.document.root, dict):
        return _of_mapping(_with_its_parents(file), judged_by)
    commands = [job.launch.started.command for job in checked.jobs if job.launch]
    if not commands:
        return _megatrons(judged_by)
    return _merged([_of_command(command, file, judged_by) for command in commands])


def _with_its_parents(file: File) -> File:
    if not isinstance(file.document.root.get("defaults"), str | list):
        return file
    return file._replace(
        document=compose(file.document, file.path, file.loader, built_in_configs())
    )


def _of_mapping(file: File, judged_by: Release) -> Glossary:
    if megatron.recognises(file.document):
        return _megatrons(judged_by)
    for trainer in () if flat.recognises(file.document) else trainers():
        if trainer.files and trainer.files.recognises(file.document):
            return _of_trainer(trainer, file, None, judged_by)
    fields = judged_by.catalog(MoEConfig).fields
    terms = {
        name: Term(
            default=... if field.required else field.default, field=name, is_required=field.required
        )
        for name, field in fields.items()
    }
    return Glossary({}, _entries(terms, f"Megatron {judged_by.minor}", judged_by))


def _of_command(command: Command, file: File, judged_by: Release) -> Glossary:
    if trainer := _trainer_of(command):
        return _of_trainer(trainer, file, command, judged_by)
    return _megatrons(judged_by)


def _trainer_of(command: Command) -> Trainer | None:
    return next(
        (each for each in trainers() if each.commands and each.commands.runs(command)), None
    )


def _of_trainer(
    trainer: Trainer, file: File, command: Command | None, judged_by: Release
) -> Glossary:
    words = trainer.vocabulary(file, command) if trainer.vocabulary else Vocabulary()
    owner = f"{trainer.name} {words.version}" if words.version else trainer.name
    flags = _entries(words.flags, owner, judged_by)
    if words.megatron_defaults is not None:
        changed = {
            name: _term_of_flag(flag, words.megatron_defaults[flag.dest])
            for name, flag in judged_by.flags.flags.items()
            if flag.dest in words.megatron_defaults
        }
        under = f"Megatron {judged_by.minor} under {owner}"
        flags = {**_megatrons(judged_by).flags, **_entries(changed, under, judged_by), **flags}
    return Glossary(flags, _entries(words.keys, owner, judged_by))


@functools.cache
def _megatrons(judged_by: Release) -> Glossary:
    table = judged_by.flags
    terms = {
        name: _term_of_flag(flag, table.defaults.get(flag.dest, ...))
        for name, flag in table.flags.items()
    }
    return Glossary(_entries(terms, f"Megatron {judged_by.minor}", judged_by), {})


def _term_of_flag(flag: Flag, default: Any) -> Term:
    # Training's seed only happens to reach a field of inference.
    field = None if flag.dest == "seed" else RENAMED.get(flag.dest, flag.dest)
    meaning = MEANINGS.get(flag.dest, "")
    if flag.kind is not None:
        takes_several = flag.nargs not in (None, "?", 1)
        return Term([flag.kind], default, flag.choices or (), field, takes_several, meaning=meaning)
    sets = f"Sets `{flag.dest}` to `{yaml_text(flag.const)}`"
    if default is not ...:
        sets += f"; its default is `{yaml_text(default)}`"
    return Term(["switch"], field=field, meaning=f"{sets}. {meaning}".strip())


def _entries(terms: Mapping[str, Term], owner: str, judged_by: Release) -> dict[str, Entry]:
    fields = judged_by.catalog(MoEConfig).fields
    entries = {}
    for name, term in terms.items():
        field = fields.get(term.field or "")
        entries[name] = Entry(term, owner, field, _doc_of(field) if field else "")
    return entries


@functools.cache
def _doc_of(field: Field) -> str:
    return " ".join(field.doc.split())


def _merged(glossaries: list[Glossary]) -> Glossary:
    """Of a script's launches, the first that has a name describes it."""
    flags = {name: entry for each in reversed(glossaries) for name, entry in each.flags.items()}
    keys = {name: entry for each in reversed(glossaries) for name, entry in each.keys.items()}
    return Glossary(flags, keys)


def _guessed(source: Source, checked: Checked) -> Glossary:
    judged_by = release(checked.megatron)
    file = File(Document(_top_level(source)), None, checked.env, {}, Loader(), {})
    if is_mapping(source) and not is_script(source):
        return _of_mapping(file, judged_by)
    for command in _possible_commands(source):
        if trainer := _trainer_of(command):
            return _of_trainer(trainer, file, command, judged_by)
    return _megatrons(judged_by)


def _top_level(source: Source) -> dict[str, Any]:
    """The keys of YAML that does not parse. One without a value is taken for a section."""
    lines = re.findall(r"(?m)^([\w-]+): *([^\s#]*)", source.text)
    return {key: value or {} for key, value in lines}


def _possible_commands(source: Source) -> Iterator[Command]:
    """Each word that looks like a program, with all the words after it."""
    texts = re.findall(r"""[^\s\\()"']+""", without_comments(source.text))
    words = list(map(Word, texts))
    programs = executables()
    starts = [
        index
        for index, text in enumerate(texts)
        if text.endswith(".py") or text in programs or texts[index - 1] == "-m"
    ]
    for index in starts[:_MOST_GUESSES]:
        yield Command(texts[index], words[index + 1 :])
