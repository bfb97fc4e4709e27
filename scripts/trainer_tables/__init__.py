"""Generate each trainer's table of keys, choices and defaults from the trainer itself.

A module here that is named like a package of moeconf/trainers has one function:

    def extract(path: pathlib.Path) -> Sections

`path` is a checkout or an unzipped wheel. The rows of the table are plain JSON values.
"""
