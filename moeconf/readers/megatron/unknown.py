"""Decide what the flags and values are that the release's parser does not take.

Each is one of four things: a flag of the early release that runs the job, one that the code beside
the script declares, a misspelling, or unknown. All but a misspelling are signs of other code.
"""

import difflib
import re
from collections.abc import Callable, Mapping

from moeconf.config.catalog import Field
from moeconf.config.plain import shorten, show
from moeconf.config.suggestions import known_as
from moeconf.config.typecheck import Mismatch
from moeconf.engine.standing import Evidence, Sign
from moeconf.flags.arguments import UnknownFlag, Unreadable
from moeconf.flags.history import declarations_of, early_release, releases_taking
from moeconf.flags.misspelling import misspelt, shortened
from moeconf.flags.table import RENAMED, BadChoice, BadValue, FlagTable, releases_with
from moeconf.gaps import Gap, Missing
from moeconf.readers.megatron.checkout import LaunchedCode
from moeconf.readers.megatron.launch import Program
from moeconf.readers.megatron.parsing import Parser
from moeconf.readers.megatron.words import Use
from moeconf.readers.values import FIELDS
from moeconf.rules.command_line.foreign import foreign_flag
from moeconf.rules.command_line.parser import MISSPELT_FLAG
from moeconf.rules.command_line.unreadable import bad_flag_value, bad_value_outside_the_model

# Where ModelOpt is installed, Megatron's own scripts add these.
_OF_MODELOPT = r"--((export|finetune-(hf|data)|qad|modelopt|freeze-base)-.*|enable-gpt-oss)"
_SPLITS_THE_LAYERS = re.compile(
    r"num-layer-list|noop-layers|standalone-embedding-stage|layers?-(partition|per-\w+-stage)"
    r"|(pipe(line)?|pp|stage)-.*(layer|partition|blocks)"
)
"""Forks have their own ways to spread layers unevenly, under names such as these."""
_OF_THE_SPLIT = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
_MOST_NAMES = 3
_MOST_HINTS = 3
"""More unknown flags than this are a fork's, and guessing at them would only mislead."""

_Test = Callable[[Use, Mismatch], bool]


class UnknownFlags:
    def __init__(
        self, parser: Parser, early: str | None, code: LaunchedCode, program: Program
    ) -> None:
        """`early` is the version of the job's Megatron, if that is from before 0.16."""
        self.parser, self.arguments, self.reading = parser, parser.arguments, parser.reading
        self.table, self.code, self.program = parser.table, code, program
        self.early = early_release(early) if early else None
        self._by_owner: dict[str, list[str]] = {}
        self._passed_over: dict[str, list[str]] = {}
        """Flags that were not judged, by the code of the rule whose silence accepts that."""

    def settle(self, fields: Mapping[str, Field]) -> None:
        arguments = self.arguments
        if not arguments.release_is_known:
            self._withhold(fields, _is_another_choice)
        names = list(arguments.unknown_flags)
        refused = {
            dest: each
            for dest, each in arguments.unreadable.items()
            if isinstance(each.cause, BadValue) and not each.hides_flags
        }
        strange = len(arguments.unknown_flags) + len(refused)
        for name in names:
            self._settle_flag(name, arguments.unknown_flags.pop(name), strange)
        for dest, unreadable in refused.items():
            self._settle_value(dest, unreadable, is_alone=strange == 1)
        if self.reading.evidence or self.early:
            for dest in self._withhold(fields, _means_unset):
                self._settle_value(dest, arguments.unreadable[dest], is_alone=False)
            for name in filter(_SPLITS_THE_LAYERS.search, map(shorten, names)):
                self._leave_the_split_open(name)
        for owner, taken in self._by_owner.items():
            note = f"taken as flags of {owner}, and not checked: {', '.join(map(shorten, taken))}"
            self.reading.notes.append(note)
        for code, passed in self._passed_over.items():
            self.reading.gaps.append(Gap(Missing.PERMISSION, _few_of(passed), waived_by=code))

    def _leave_the_split_open(self, name: str) -> None:
        for dest in _OF_THE_SPLIT:
            if dest not in self.arguments.written:
                self.arguments.values.pop(dest, None)
                self.parser.unsettled[dest] = Gap(Missing.SPLIT, name)

    def _settle_flag(self, name: str, flag: UnknownFlag, strange: int) -> None:
        if re.fullmatch(_OF_MODELOPT, name) and not releases_with(name):
            self._note("ModelOpt", name)
        elif self.early in declarations_of(name):
            self._note(f"Megatron {self.early}", name)
        elif declarations := self.code.declared.get(name):
            self._note(declarations[0].path, name)
            self._pass_over(name, foreign_flag.code)
            self._check_declared_choices(name, flag)
        elif meant := self._flag_misspelt(name, is_alone=strange == 1):
            self._report_misspelling(name, flag, meant)
        elif self.program.is_a_tool and not declarations_of(name):
            self._note(self.program.name, name)
            self._pass_over(name, foreign_flag.code)
        else:
            meant = self._flag_resembled(name) if strange <= _MOST_HINTS else None
            is_certain = self._is_certainly_refused(name)
            self.arguments.unknown_flags[name] = flag._replace(is_certain=is_certain, meant=meant)
            if not is_certain:
                self._pass_over(name, foreign_flag.code)

    def _is_certainly_refused(self, name: str) -> bool:
        """A program that is not Megatron's may add flags, though hardly those of a release."""
        if self.arguments.release_is_known:
            return self.program.is_megatrons or bool(releases_with(name))
        is_read = self.code.runs_the_checkout and self.program.is_megatrons and not self.early
        return is_read and bool(self.code.declared) and bool(releases_with(name))

    def _flag_misspelt(self, name: str, is_alone: bool) -> str | None:
        if declarations_of(name):
            return None
        # A flag that stands beside this one is not what this one was meant to be.
        absent = [
            other
            for other, flag in self.table.flags.items()
            if flag.dest not in self.arguments.written
            and (self.program.is_megatrons or RENAMED.get(flag.dest, flag.dest) in FIELDS)
        ]
        given = self.parser.names
        absent += [n for n in self.code.declared if n not in self.table.flags and n not in given]
        meant = flag_misspelt(name, absent, self.table)
        if meant is None and is_alone and self.program.is_megatrons:
            return shortened(name, absent)
        return meant

    def _flag_resembled(self, name: str) -> str | None:
        """A guess that is good enough for a hint, and not for an error."""
        if declarations_of(name):
            return None
        if dest := self.table.dest_of(known_as(name, FIELDS) or ""):
            return self.table.names_of(dest)[0]
        absent = [other for other in self.table.flags if other not in self.parser.names]
        close = difflib.get_close_matches(shorten(name), absent, n=1, cutoff=0.92)
        return close[0] if close else None

    def _report_misspelling(self, name: str, flag: UnknownFlag, meant: str) -> None:
        message = f"{show(name)} is no flag of megatron-core {self.table.version}"
        self.reading.report(MISSPELT_FLAG, message, flag.location, [name], f"Did you mean {meant}?")
        if meant in self.table.flags and self.table.flags[meant].dest not in self.arguments.written:
            self.arguments.values.pop(self.table.flags[meant].dest, None)

    def _check_declared_choices(self, name: str, flag: UnknownFlag) -> None:
        listed = [each.flag.choices for each in self.code.declared[name]]
        if not all(listed) or not flag.is_readable:
            return
        choices = [str(choice) for each in listed for choice in each or ()]
        for word in flag.words[:1]:
            if word not in choices and not word[:1].isdigit():
                refusal = BadChoice(word, choices)
                rule = bad_flag_value if misspelt(word, choices) else bad_value_outside_the_model
                hint = refusal.hint or f"{self.code.declared[name][0].path} lists the choices."
                self.reading.report(rule, f"{name} {refusal}", flag.location, [name], hint)

    def _withhold(self, fields: Mapping[str, Field], is_foreign: _Test) -> list[str]:
        """Take back values that the parser accepts and their field does not, if a fork may have
        a use for them. Return their destinations."""
        arguments, withheld = self.arguments, []
        for dest, use in self.parser.last.items():
            field = fields.get(RENAMED.get(dest, dest))
            is_from_its_flag = dest in arguments.written and arguments.written[dest].location
            if not (field and is_from_its_flag and dest in arguments.values):
                continue
            try:
                field.shape.check(arguments.values[dest])
            except Mismatch as mismatch:
                if is_foreign(use, mismatch):
                    cause, words = BadValue(mismatch.message, mismatch.hint), use.words or []
                    arguments.unreadable[dest] = Unreadable(use.name, cause, words, is_foreign=True)
                    del arguments.values[dest]
                    withheld.append(dest)
        return withheld

    def _settle_value(self, dest: str, refused: Unreadable, is_alone: bool) -> None:
        arguments, use = self.arguments, Use(refused.flag, refused.words, None)
        takers = [] if refused.is_foreign else releases_taking(use.name, use.words)
        declaration = None if refused.is_foreign else self.code.declaration_taking(use)
        if self.early in takers or declaration:
            del arguments.unreadable[dest]
            self._note(declaration.path if declaration else f"Megatron {self.early}", str(use))
        elif arguments.release_is_known:
            return
        elif isinstance(refused.cause, BadChoice) and not takers:
            word, choices = refused.cause.word, refused.cause.choices
            if misspelt(word, choices) or (is_alone and _is_a_nickname(word, choices)):
                arguments.unreadable[dest] = refused._replace(is_misspelt=True)
                return
            arguments.unreadable[dest] = refused._replace(is_foreign=True)
        elif takers or refused.is_foreign:
            arguments.unreadable[dest] = refused._replace(is_foreign=True)
        else:
            return
        self.parser.unsettled[dest] = gap = Gap(Missing.CHOICE, use.name)
        if RENAMED.get(dest, dest) in FIELDS:
            self.reading.gaps.append(gap)
            self._add_evidence(str(use))
        else:
            self._pass_over(str(use), bad_value_outside_the_model.code)

    def _note(self, owner: str, name: str) -> None:
        self._by_owner.setdefault(owner, []).append(name)

    def _pass_over(self, name: str, code: str) -> None:
        self._passed_over.setdefault(code, []).append(name)
        self._add_evidence(name)

    def _add_evidence(self, name: str) -> None:
        if not self.arguments.release_is_known:
            self.reading.evidence.append(Evidence(Sign.FORK, shorten(name)))


def flag_misspelt(name: str, candidates: list[str], table: FlagTable) -> str | None:
    """The flag that `name` is plainly meant to be: by a slip, or by the name of its field."""
    plain = shorten(name).lower().strip("-\u2013\u2014").replace("_", "-")
    field = plain.replace("-", "_")
    if field in FIELDS and (dest := table.dest_of(field)):
        return f"--{plain}" if f"--{plain}" in table.flags else table.names_of(dest)[0]
    return _run_together(name, table) or misspelt(name, candidates, table.flags)


def _run_together(name: str, table: FlagTable) -> str | None:
    """The flag at the start of a word that has its value, or the next flag, stuck to it."""
    for joint in re.finditer(r"[^\w-]|(?<=\w)--|(?<=[a-z])\d+$", shorten(name)):
        flag = table.flags.get(start := name[: joint.start()])
        if flag and (flag.kind == "int" or not joint[0].isdigit()):  # --data-path2 is a fork's
            return start
    return None


def _is_another_choice(use: Use, mismatch: Mismatch) -> bool:
    words = use.words or []
    is_slip = mismatch.meant and any(misspelt(word, [mismatch.meant]) for word in words)
    return mismatch.kind == "choice" and not is_slip and "None" not in words


def _means_unset(use: Use, mismatch: Mismatch) -> bool:
    """Forks write -1 for "unset" or "all". No layout can be checked without its sizes, though."""
    return use.words == ["-1"] and not use.name.endswith("-parallel-size")


def _is_a_nickname(word: str, choices: list[str]) -> bool:
    """Such as a2a or bfloat16. A longer name for something else may well be a fork's choice."""
    meant = known_as(word, choices)
    return meant is not None and meant[0].lower() == word[0].lower() and "_" not in word


def _few_of(names: list[str]) -> str:
    if len(names) > _MOST_NAMES:
        return f"{len(names)} unknown flags"
    return ", ".join(map(shorten, names))
