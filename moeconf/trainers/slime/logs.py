"""slime in a log: Megatron's table of arguments, with slime's own among them."""

from moeconf.readers.logs import PrintedArguments
from moeconf.readers.megatron.words import Use, as_text
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import Place
from moeconf.trainers.slime.flags import OwnFlags
from moeconf.trainers.slime.job import add_slimes_part, model_of
from moeconf.trainers.slime.table import READ, declared, megatron_defaults, setting_of


def add_to_table(reading: Reading, printed: PrintedArguments, file: File) -> None:
    """The table is printed before slime changes the dispatcher, and knows nothing of roll-outs."""
    own, given = OwnFlags([], reading), {}
    for flag in declared():
        value, location = printed.values.get(setting_of(flag), (None, None))
        if value is not None and value != declared()[flag].default:
            given[flag] = Use(flag, [as_text(value)], location)
            own.set(setting_of(flag), value, Place(location))
    for name in printed.unknown.intersection(READ.values()):
        own.values.pop(name, None)
    given |= {use.name: use for use in printed.uses}
    if printed.values.get("seq_length", (None, None))[0] == megatron_defaults()["seq_length"]:
        given.pop("--seq-length", None)
    overrides = own.override(file.overrides)
    model = model_of(own, reading, file)
    add_slimes_part(reading, own, given, file._replace(overrides=overrides), model)
