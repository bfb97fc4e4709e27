"""Scan a log once, and find its jobs: in Megatron's tables, or else in what its trainer printed."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

from moeconf.diagnostics import Location
from moeconf.environment import Environment
from moeconf.gaps import Gap, Missing
from moeconf.readers.logs import Addition, Arguments, arguments_of, read_table
from moeconf.readers.logs.loading import LAST_WORDS, NOTHING_LOADED, note_random_start
from moeconf.readers.logs.tables import Table, Tables
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import Place
from moeconf.rules.logs import NO_JOB
from moeconf.syntax.commands import Command, Word, is_pasted
from moeconf.syntax.document import Document
from moeconf.syntax.limits import Refusal, Unrelated
from moeconf.syntax.loader import Loader
from moeconf.syntax.logs.configs import Configs, LastLines, PrintedConfig
from moeconf.syntax.logs.failures import Ending, Failures, Kind, device_in
from moeconf.syntax.logs.lines import Line
from moeconf.syntax.logs.literals import Damaged, depth_change, strings_in
from moeconf.syntax.logs.printout import Printout
from moeconf.syntax.logs.recognising import is_named_as_a_log
from moeconf.syntax.logs.stream import scan
from moeconf.syntax.parsing import parse_document
from moeconf.syntax.source import LogText, Source
from moeconf.trainers import executables, trainers
from moeconf.trainers.common.record import HYDRAS_OVERRIDES, Logs, Overrides, Trainer

_FEWEST_ROWS = 3
_START = 20_000
_KEY_FIRST = (
    r"""(?:\s*+(?:#.*+|---))*+\s*+(?:[a-z_$-][\w-]*+:\s|MODEL_ARGS|ENV_VARS|\{\s*+["a-z])"""
)


class _Config(NamedTuple):
    line: int
    trainer: Logs
    printout: Printout
    document: Document | None
    """None if it is damaged."""


class Log(LogText):
    """What a scan has found."""

    tables: list[Table]
    configs: list[_Config]
    single_lines: dict[str, Line]
    """Lists of overrides, the count of GPUs and the like, by the text that marks each."""
    has_lost_jobs: bool
    ending: Ending
    kept: dict[int, str]

    def lines(self) -> Sequence[str]:
        return _KeptLines(self.kept)

    def target(self, env: Environment) -> Environment:
        """With the size of a device that ran out of memory, unless the caller names one."""
        devices = (device_in(failure.text) for failure in self.ending.failures)
        device = next(filter(None, devices), None)
        if device is None or env.capacity:
            return env
        return dataclasses.replace(env, device=env.device or device[0], memory_gib=device[1])

    def rows_of(self, job: str | None) -> Arguments:
        named = (each for each in self.tables if job in (None, _name("table", each.line)))
        table = next(named, None) if job is None or len(self.tables) > 1 else None
        return arguments_of(table, self.path) if table else {}

    def config_of(self, job: str | None) -> Document | None:
        configs = [] if self.tables else [each for each in self.configs if each.document]
        if len(configs) > 1:
            configs = [c for c in configs if f"{job},".startswith(f"{_name('config', c.line)},")]
        return configs[0].document if configs else None


class _KeptLines(Sequence[str]):
    """Any other line of the log is empty here."""

    def __init__(self, kept: dict[int, str]) -> None:
        self._kept, self._numbers = kept, range(1, max(kept, default=0) + 1)

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._kept.get(number, "") for number in self._numbers[index]]
        return self._kept.get(self._numbers[index], "")


def log_at(path: str, loader: Loader) -> Log | None:
    """None if the file turns out to be something else."""
    log = loader.logs.get(path)
    if not isinstance(log, Log):
        log = _scanned(path, loader)
        if not _is_a_log(log, loader):
            return None
    loader.logs[path] = loader.sources[path] = log
    return log


def _is_a_log(log: Log, loader: Loader) -> bool:
    """A config or a pasted command may hold a failure's words, or be what a trainer prints."""
    failures = [*log.ending.failures, *log.ending.earlier_run]
    has_exception = any(each.frames or each.kind is Kind.EXCEPTION for each in failures)
    if log.tables or HYDRAS_OVERRIDES in log.single_lines:
        return True
    is_named, found = is_named_as_a_log(log.path), bool(failures or log.configs)
    if is_named and found:
        return True
    head = Source(log.path, loader.head(log.path)[:_START].decode(errors="replace"))
    if re.match(_KEY_FIRST, head.text):
        return bool(failures) and (
            any(each.frames for each in failures) or not _parses(log, loader)
        )
    if is_pasted(head, executables()):
        return has_exception or bool(log.configs)
    return is_named or found or log.ending.survived is not None


def _parses(log: Log, loader: Loader) -> bool:
    try:
        parse_document(Source(log.path, loader.head(log.path).decode(errors="replace")))
    except Refusal:
        return False
    return True


def _scanned(path: str, loader: Loader) -> Log:
    by_printout = {
        printout: each for each in trainers() if each.logs for printout in each.logs.configs
    }
    failures = Failures(LAST_WORDS)
    tables, configs = Tables(failures.job_starts), Configs(by_printout, failures.job_starts)
    of_trainers = (cue for logs in _trainers_logs() for cue in _cues_of_single_lines(logs))
    single = LastLines([NOTHING_LOADED, *of_trainers])
    scan(loader.blocks(path), [tables, configs, single, failures])

    log, printed = Log(path, ""), configs.finish()
    log.tables = [table for table in tables.finish() if len(table.rows) >= _FEWEST_ROWS]
    log.configs = [c for each in printed for c in _parsed(each, by_printout[each.printout], path)]
    if any(each.document and not each.printout.is_summary for each in log.configs):
        log.configs = [each for each in log.configs if not each.printout.is_summary]
    log.single_lines, log.ending = single.found, failures.finish()
    log.has_lost_jobs = tables.has_lost_some if log.tables else configs.has_lost_some
    log.kept = dict(_lines_to_show(log, printed))
    return log


def _trainers_logs() -> list[Logs]:
    return [each.logs for each in trainers() if each.logs]


def _cues_of_single_lines(logs: Logs) -> Iterator[str]:
    if logs.gpus:
        yield logs.gpus
    if logs.overrides:
        yield from (logs.overrides.cue, *logs.overrides.options.values())


def _parsed(printed: PrintedConfig, trainer: Trainer, path: str) -> Iterator[_Config]:
    """Nothing for what another program has printed under the same heading."""
    assert trainer.logs
    assert trainer.files
    document = printed.parse(path)
    if document is None or (isinstance(document.root, dict) and trainer.files.recognises(document)):
        yield _Config(printed.line, trainer.logs, printed.printout, document)


def _lines_to_show(log: Log, printed: list[PrintedConfig]) -> Iterator[tuple[int, str]]:
    for table in log.tables:
        rows = filter(None, [*table.rows.values(), table.vocabulary])
        yield from ((row.line, row.excerpt) for row in rows)
    lines = [line for config in printed for line in config.lines]
    lines += [failure.line for failure in (*log.ending.failures, *log.ending.earlier_run)]
    for line in (*lines, *log.single_lines.values()):
        yield line.number, line.prefix + line.text


def read_log(file: File) -> list[Reading]:
    log: Log = file.document.root
    readings = _of_tables(log, file) or _of_configs(log, file)
    is_excerpt = any(gap.kind is Missing.LOG_CONFIG for each in readings for gap in each.gaps)
    if is_excerpt or not readings:
        readings = _of_overrides(log, file) or readings
    if not readings:
        raise _no_job(log)
    if log.has_lost_jobs:
        readings[0].gaps.append(Gap(Missing.LOG_JOBS))
    if survived := log.ending.survived:
        note = f"the job went on after the failure on line {survived.line.number}"
        readings[0].notes.append(note)
    return readings


def _name(what: str, line: int) -> str:
    return f"{what} at line {line}"


def _of_tables(log: Log, file: File) -> list[Reading]:
    readings = [read_table(table, file, _addition_to(table)) for table in log.tables]
    if len(readings) > 1:
        for table, reading in zip(log.tables, readings, strict=True):
            reading.name = _name("table", table.line)
    if line := log.single_lines.get(NOTHING_LOADED):
        pairs = zip(log.tables, readings, strict=True)
        for reading in [reading for table, reading in pairs if table.line < line.number][-1:]:
            note_random_start(reading, Location(log.path, line.number, line.column))
    return readings


def _addition_to(table: Table) -> Addition | None:
    of_trainers = (logs.table for logs in _trainers_logs() if logs.table)
    return next((rows.add for rows in of_trainers if rows.marks <= table.rows.keys()), None)


def _of_configs(log: Log, file: File) -> list[Reading]:
    readings = []
    readable = [config for config in log.configs if config.document]
    for line, trainer, printout, document in readable:
        assert document
        cache = file.cache.setdefault((__name__, line), {})
        own = trainer.configs[printout](file._replace(document=document, cache=cache))
        for reading in own:
            if len(readable) > 1:
                reading.name = ", ".join(filter(None, [_name("config", line), reading.name]))
            if trainer.gpus in log.single_lines and reading.gpus is None:
                _count_gpus(reading, log.single_lines[trainer.gpus], trainer.gpus, log.path)
        readings += own
    if readings and log.configs[-1].document is None:
        readings[0].gaps.append(Gap(Missing.LOG_CONFIG))
    return readings


def _count_gpus(reading: Reading, line: Line, label: str, path: str) -> None:
    if count := re.search(rf"{re.escape(label)}([1-9][0-9]{{0,6}})\b", line.text):
        place = Place(Location(path, line.number, line.column + count.start()))
        reading.gpus, reading.places["gpus"] = int(count[1]), place


def _of_overrides(log: Log, file: File) -> list[Reading]:
    for overrides in (logs.overrides for logs in _trainers_logs() if logs.overrides):
        command = _command_in(log, overrides)
        if command and (readings := overrides.read(command, file)):
            return readings
    return []


def _command_in(log: Log, overrides: Overrides) -> Command | None:
    words, lines = [], []
    for option, cue in overrides.options.items():
        if line := log.single_lines.get(cue):
            before, _, value = line.text.partition(cue)
            at = Location(log.path, line.number, line.column + len(before + cue))
            words += [Word(option, at), Word(value.strip(), at)]
            lines.append(line)
    if line := log.single_lines.get(overrides.cue):
        if depth_change(line.text) or "[" not in line.text:
            return None
        try:
            words += [Word(text, at) for text, at in strings_in(line, log.path)]
        except Damaged:
            return None
        lines.append(line)
    if not lines:
        return None
    return Command("", words, Location(log.path, lines[-1].number, lines[-1].column))


def _no_job(log: Log) -> Refusal:
    if log.configs:
        line = log.configs[-1].line
        message = f"the config that the log prints from line {line} on is damaged or cut short"
        return Refusal(NO_JOB, message, Location(log.path, line, 1))
    return Unrelated(NO_JOB, f"{log.path} holds no job's settings")
