"""NeMo-RL's keys, for an editor."""

from moeconf.readers.reading import File
from moeconf.readers.values import FIELDS
from moeconf.syntax.commands import Command
from moeconf.trainers.bridge.providers import JOB_ONLY
from moeconf.trainers.common.tables import load_table
from moeconf.trainers.common.vocabulary import Term, Vocabulary, passed_on, term_of_row
from moeconf.trainers.nemo_rl.names import KEY_OF_FIELD
from moeconf.trainers.nemo_rl.tables import MEGATRON_KEYS


def vocabulary_of(file: File, command: Command | None) -> Vocabulary:
    """The keys of all its programs, since a file does not say which one it is for."""
    sections = load_table(__package__).sections
    keys: dict[str, Term] = {}
    for program in sections["programs"].values():
        for section, declared in program["keys"].items():
            for name in declared["types"]:
                for key, row in sections.get(name, {}).items():
                    keys.setdefault(f"{section}.{key}", term_of_row(row))
    roles = [key.removesuffix(".megatron_cfg.enabled") for key in keys if _is_a_switch(key)]
    for role in roles:
        for name in MEGATRON_KEYS:
            keys.setdefault(f"{role}.megatron_cfg.{name}", Term())
        for field, key in KEY_OF_FIELD.items():
            path = f"{role}.{key}"
            keys[path] = keys.get(path, Term())._replace(field=field)
        fields = FIELDS.keys() - JOB_ONLY - KEY_OF_FIELD.keys()
        keys |= passed_on(f"{role}.megatron_cfg.model_overrides", fields)
    return Vocabulary(keys={key: term for key, term in keys.items() if "*" not in key})


def _is_a_switch(key: str) -> bool:
    return key.partition(".")[2] == "megatron_cfg.enabled"
