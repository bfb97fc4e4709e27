"""All that the rest of moeconf knows about a trainer."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from moeconf.readers.coverage import Coverage
from moeconf.readers.reading import File, Reading
from moeconf.syntax.commands import Command
from moeconf.syntax.document import Document
from moeconf.syntax.logs.printout import Printout
from moeconf.trainers.common.vocabulary import Vocabulary

if TYPE_CHECKING:
    from moeconf.readers.logs import PrintedArguments


class ConfigFiles(NamedTuple):
    """The YAML or JSON files of a trainer."""

    recognises: Callable[[Document], bool]
    read: Callable[[File], list[Reading]]
    sections: Collection[str] = ()
    """Top-level keys that mark a file as a job's even while its `defaults:` cannot be found."""
    built_in: Collection[str] = ()
    """The trainer's own Hydra configs, which a `defaults:` list may name without their files."""
    coverage: Callable[[Document], Coverage | None] = lambda document: None
    """For a trainer that is recognised by keys which other trainers have too."""


class Commands(NamedTuple):
    """The launches of a trainer, as they stand in scripts."""

    runs: Callable[[Command], bool]
    read: Callable[[Command, File], list[Reading]]
    is_tool: Callable[[Command], bool] = lambda command: False
    """Picks out the trainer's programs that take a job's flags and train nothing."""
    executables: Mapping[str, Collection[str]] = {}
    """The programs that the trainer installs, each with its subcommands."""


class FlagFiles(NamedTuple):
    """Scripts that only fill an array with flags, for the trainer's launch scripts to source."""

    array: str
    read: Callable[[Command, File], list[Reading]]


HYDRAS_OVERRIDES = "Error executing job with overrides: "


class Overrides(NamedTuple):
    """The words of a launch, where a log has them as a printed list."""

    read: Callable[[Command, File], list[Reading]]
    """Nothing, if they are another program's."""
    cue: str = HYDRAS_OVERRIDES
    options: Mapping[str, str] = {}
    """Its options that the log gives in lines of their own, each with the text before its value."""


class TableRows(NamedTuple):
    """What a trainer adds to Megatron's table of arguments."""

    marks: frozenset[str]
    """Rows that together tell its table from others."""
    add: "Callable[[Reading, PrintedArguments, File], None]"


class Logs(NamedTuple):
    """What a trainer prints of its job."""

    configs: Mapping[Printout, Callable[[File], list[Reading]]] = {}
    """Each reader is given the printed config as the file's document."""
    overrides: Overrides | None = None
    table: TableRows | None = None
    gpus: str | None = None
    """The text before the count of GPUs, where the config does not give it."""


class Trainer(NamedTuple):
    name: str
    """As its makers write it."""
    files: ConfigFiles | None = None
    commands: Commands | None = None
    flag_files: FlagFiles | None = None
    logs: Logs | None = None
    as_mapping: Callable[[Any], dict[str, Any] | None] = lambda config: None
    """Turns the trainer's config object into what its file would hold. None for any other."""
    vocabulary: Callable[[File, Command | None], Vocabulary] | None = None
    """What a launch of the trainer may set or, without a command, what one of its files may."""
