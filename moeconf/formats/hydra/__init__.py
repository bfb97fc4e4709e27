"""A file with a `defaults:` list, which is composed and then read as whatever it turns out to be.

The other modules here serve the trainers that are configured through Hydra.
"""

from moeconf.formats.document import Document
from moeconf.formats.reading import File, Reading


def recognises(document: Document) -> bool:
    """A mapping of that name is there for its anchor, or belongs to another tool."""
    return isinstance(document.root.get("defaults"), str | list)


def read(file: File) -> list[Reading]:
    from moeconf.formats import reader_for
    from moeconf.formats.hydra.defaults import compose

    if __name__ not in file.cache:
        file.cache[__name__] = compose(file, file.document, file.path)
    tree = file.cache[__name__]
    return reader_for(tree)(file._replace(document=tree))
