"""verl's keys, for an editor."""

from typing import Any

from moeconf.readers.reading import File
from moeconf.readers.values import FIELDS
from moeconf.syntax.commands import Command
from moeconf.trainers.bridge.providers import JOB_ONLY
from moeconf.trainers.common.tables import load_releases, load_table
from moeconf.trainers.common.vocabulary import Term, Vocabulary, passed_on, term_of_row
from moeconf.trainers.verl import roles
from moeconf.trainers.verl.optimizer import DDP_FIELDS, OPTIMIZER_FIELDS, SHARDING_FIELDS
from moeconf.trainers.verl.table import VERL


def vocabulary_of(file: File, command: Command | None) -> Vocabulary:
    version = VERL.version(file)
    release = version.recorded if version else None
    sections = (
        load_releases(VERL.package)[release] if release else load_table(VERL.package).sections
    )
    is_sft = _is_sft(file, command)
    keys = _declared(sections.get("sft" if is_sft else "ppo", {}), sections.get("classes", {}))
    for role in [roles.SFT] if is_sft else [roles.ACTOR, roles.REF, roles.CRITIC]:
        keys = _passed_on(role) | keys
        for key, field in _fields_by_key(role).items():
            if key in keys:
                keys[key] = keys[key]._replace(field=field)
    return Vocabulary(keys=keys, version=release)


def _is_sft(file: File, command: Command | None) -> bool:
    if command is None:
        return "engine" in file.document.root
    names_engine = any(word.text.startswith("engine=") for word in command.words)
    return names_engine or "sft_trainer" in command.program


def _declared(defaults: dict[str, Any], classes: dict[str, Any]) -> dict[str, Term]:
    """The config has the defaults, and the class of each section has the types and choices."""
    keys = {}
    for key, default in defaults.items():
        section, _, name = key.rpartition(".")
        owner = str(defaults.get(f"{section}._target_")).rpartition(".")[2]
        if name != "_target_":
            term = term_of_row(classes.get(f"{owner}.{name}", {}))
            keys[key] = term._replace(default=default, is_required=False)
    return keys


def _passed_on(role: roles.Role) -> dict[str, Term]:
    keys = passed_on(role.key(roles.MODEL_OVERRIDES), FIELDS.keys() - JOB_ONLY)
    if role.optim:
        keys |= passed_on(role.key(roles.DDP_OVERRIDES), DDP_FIELDS)
        keys |= passed_on(f"{role.optim}.{roles.OPTIMIZER_OVERRIDES}", OPTIMIZER_FIELDS)
    return keys


def _fields_by_key(role: roles.Role) -> dict[str, str]:
    fields = {key: term.field for key, term in _passed_on(role).items() if term.field}
    for field in (*roles.GRID, *SHARDING_FIELDS, "sequence_parallel"):
        fields[role.key(field)] = field
    return fields | {role.micro_batch: "micro_batch_size", role.tokens: "max_tokens_per_gpu"}
