"""The options that describe a file's check, from the command line, a comment or a project file.

table.py declares each of them once, for all three. `for_file` combines the three.
"""

import argparse
import os
import re
from collections.abc import Mapping

from moeconf.cli.options.table import Layer, combined
from moeconf.cli.options.upwards import project_of
from moeconf.jobs.opening import open_log
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader


def for_file(
    args: argparse.Namespace, path: str, texts: Mapping[str, str] = {}
) -> argparse.Namespace:
    """The command line's `args`, with what the file's comments and its project file add.

    `texts` stand in for files that are not saved. Raises `Refusal` for a bad comment, and its
    subclass `BadProject` for a bad project file.
    """
    project = project_of(path, texts)
    layers: list[Layer] = project.layers_for(path) if project else []
    loader, comment = Loader(texts), None
    try:
        source = open_log(path, loader) or loader.read(path)
    except Refusal:
        is_a_pipe = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
        if is_a_pipe:  # of anything else, the check itself will say what is wrong
            raise
    else:
        if re.search(r"(?i)moeconf\s*+:", source.text):
            from moeconf.cli.options.comments import options_in

            comment = options_in(source)
    own = argparse.Namespace(**vars(args) | combined([*layers, comment or {}, vars(args)]))
    own.texts = {**texts, **loader.stored}
    own.logs = loader.logs
    own.models = project.models if project else {}
    own.has_comment = comment is not None
    return own
