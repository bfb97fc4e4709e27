"""Choose the reader of a file of keys and values. Each is imported only when its turn comes."""

from moeconf.readers import flat
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.document import Document
from moeconf.syntax.limits import Refusal
from moeconf.trainers import built_in_configs, trainers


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
    for trainer in trainers():
        if trainer.files and trainer.files.recognises(document):
            return trainer.files.read(file)
    from moeconf.readers import huggingface

    return huggingface.read(file) if huggingface.recognises(document) else flat.read(file)


def _composed(file: File) -> Document:
    from moeconf.syntax.hydra.defaults import NothingIncluded, compose

    try:
        return compose(file.document, file.path, file.loader, built_in_configs())
    except NothingIncluded as refusal:
        sections = {key for each in trainers() if each.files for key in each.files.sections}
        keys = file.document.root.keys()
        if len(keys) == 1 or keys & {*FIELDS, *sections, "hydra"}:
            raise
        found = refusal.diagnostic
        message = f"no key is a field, and {found.message}"
        raise Refusal(NOT_A_CONFIG, message, found.location) from None
