"""Choose the reader of a file of keys and values. Each is imported only when its turn comes."""

from moeconf.jobs.foreign import of_mapping
from moeconf.readers import flat
from moeconf.readers.coverage import Coverage
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.document import Document
from moeconf.syntax.limits import Refusal, Unrelated
from moeconf.trainers import built_in_configs, trainers

_OF_A_MODEL = ("architectures", "hidden_size", "text_config", "thinker_config")


def read_mapping(file: File) -> list[Reading]:
    document = file.document
    if flat.recognises(document):
        return flat.read(file)
    from moeconf.readers import megatron

    if megatron.recognises(document):
        return megatron.read(file)
    # A mapping of that name is there for its anchor, or belongs to another tool.
    if isinstance(document.root.get("defaults"), str | list):
        if __name__ not in file.cache:
            file.cache[__name__] = _composed(file)
        return read_mapping(file._replace(document=file.cache[__name__]))
    if (entry := (__name__, "coverage")) not in file.cache:
        file.cache[entry] = refuse_if_foreign(document, file.path)
    readings = _read(file)
    # Too few keys to be another format. They are read first, since a limit is the better cause.
    if file.path and (coverage := file.cache[entry]) and coverage.is_nothing_known:
        raise of_mapping(coverage)
    return readings


def _read(file: File) -> list[Reading]:
    for trainer in trainers():
        if trainer.files and trainer.files.recognises(file.document):
            return trainer.files.read(file)
    from moeconf.readers import huggingface

    return huggingface.read(file) if _is_a_model(file.document, file.path) else flat.read(file)


def refuse_if_foreign(document: Document, path: str | None) -> Coverage | None:
    coverage = _coverage_of(document, path)
    if coverage and coverage.is_foreign:
        raise of_mapping(coverage) from None
    return coverage


def _coverage_of(document: Document, path: str | None) -> Coverage | None:
    """What its reader would understand. None for a file whose keys can only be that reader's."""
    for trainer in trainers():
        if trainer.files and trainer.files.recognises(document):
            return trainer.files.coverage(document)
    return None if _is_a_model(document, path) else flat.coverage(document)


def _is_a_model(document: Document, path: str | None) -> bool:
    """Trainers' YAML has a `model_type` too."""
    from moeconf.readers import huggingface

    is_yaml = (path or "").endswith((".yaml", ".yml"))
    has_sizes = not document.root.keys().isdisjoint(_OF_A_MODEL)
    return huggingface.recognises(document) and (has_sizes or not is_yaml)


def _composed(file: File) -> Document:
    from moeconf.syntax.hydra.defaults import NothingIncluded, compose

    try:
        return compose(file.document, file.path, file.loader, built_in_configs())
    except Refusal as refusal:
        found = refusal.diagnostic
        keys = file.document.root.keys() - {"defaults", "hydra"}
        sections = {key for each in trainers() if each.files for key in each.files.sections}
        # What could not be included may be the very part that shows whose file this is.
        seems_ours = 3 * len(keys & sections) >= len(keys)
        coverage = None if seems_ours else _coverage_of(file.document, file.path)
        if coverage and coverage.is_foreign:
            raise of_mapping(coverage) from None
        has_our_keys = file.document.root.keys() & {*FIELDS, *sections, "hydra"}
        if not isinstance(refusal, NothingIncluded) or not keys or has_our_keys:
            raise
        message = f"no key is a field, and {found.message}"
        raise Unrelated(NOT_A_CONFIG, message, found.location) from None
