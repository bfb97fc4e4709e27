"""Fill the destinations from flags, overrides and a model, as Megatron's parser would."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from moeconf.config.typecheck import Mismatch
from moeconf.diagnostics import Location
from moeconf.flags.arguments import Arguments, UnknownFlag, Unreadable, Written
from moeconf.flags.history import declarations_of
from moeconf.flags.table import RENAMED, BadValue, convert
from moeconf.gaps import Gap, Missing
from moeconf.readers.megatron.words import (
    Use,
    flag_named,
    has_surplus,
    known_words,
    unset_variables,
    use_in_override,
)
from moeconf.readers.reading import Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS
from moeconf.rules.command_line import parser as rules
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.commands import Word, inputs_among
from moeconf.syntax.limits import MOST_FINDINGS, Refusal

# Their flags count only beside another, so the field is set after the flags are worked through.
_SET_LAST = ("num_query_groups",)
# Rare flags that change what the others mean. Were they unknown too, nothing could be checked.
STRUCTURAL = frozenset(
    {"hybrid_layer_pattern", "hybrid_override_pattern", "mtp_hybrid_override_pattern"}
    | {"encoder_num_layers", "encoder_seq_length", "skip_train"}
    | {"tensor_parallel_num_sequence_shards"}
)


class Parser:
    def __init__(
        self, arguments: Arguments, reading: Reading, shared_words: Container[Location | None] = ()
    ) -> None:
        self.arguments, self.reading, self._shared_words = arguments, reading, shared_words
        self.table = arguments.table
        self.names: set[str] = set()
        """The flags that are given."""
        self.last: dict[str, Use] = {}
        self.unsettled: dict[str, Gap | None] = {}
        """The destinations that an unknown word may set, each with what would settle it."""

    def take_flags(self, uses: Iterable[Use], is_own: Callable[[str], bool]) -> None:
        repeats = 0
        for use in uses:
            self.names.add(use.name)
            if not use.name and use.unknown:
                self._take_unknown_word(use, use.unknown)
            elif use.name in self.table.flags:
                if repeats < MOST_FINDINGS and self._warn_of_repeat(use):
                    repeats += 1
                self.last[self.table.flags[use.name].dest] = use
            elif use.words is not None and not is_own(use.name):
                self._take_unknown_flag(use)
        for use in self.last.values():
            self._take(use)

    def take_unknown(self, gaps: Mapping[str, Gap]) -> None:
        """Leave these destinations without a value."""
        for dest, gap in gaps.items():
            self.arguments.values.pop(dest, None)
            self.unsettled[dest] = gap

    def _take_unknown_flag(self, use: Use) -> None:
        flag = UnknownFlag(
            use.words or [], use.name_at or use.location, is_readable=known_words(use) is not None
        )
        self.arguments.unknown_flags.setdefault(use.name, flag)
        if len(self.arguments.unknown_flags) > MOST_FINDINGS:
            message = f"more than {MOST_FINDINGS} of the flags are not Megatron's"
            raise Refusal(NOT_A_CONFIG, message, use.location)

    def _take_unknown_word(self, use: Use, word: Word) -> None:
        """Flags that are written are believed. Any other may be in the word."""
        if word.among is None:
            self.reading.gaps.append(Gap(Missing.FLAGS, word.text, inputs_among(word.unknown)))
            for dest in self.table.defaults.keys() - STRUCTURAL:
                self.arguments.values.pop(dest, None)
                self.unsettled[dest] = None
        for name in self.table.flags.keys() & (word.among or ()):
            self.last[self.table.flags[name].dest] = use._replace(name=name)

    def _warn_of_repeat(self, use: Use) -> bool:
        earlier = self.last.get(dest := self.table.flags[use.name].dest)
        if earlier is None or earlier.unknown or use.unknown:
            return False
        if self._meaning(earlier) == self._meaning(use):
            return False
        # To repeat a flag of a shared array is the one way to change it for a single launch.
        was_shared, is_shared = (
            (u.name_at or u.location) in self._shared_words for u in (earlier, use)
        )
        if was_shared and not is_shared:
            return False
        where = f" on line {earlier.location.line}" if earlier.location else ""
        message = f"{use} replaces {earlier}{where}"
        self.reading.report(rules.REPEATED_FLAG, message, use.location, [RENAMED.get(dest, dest)])
        return True

    def _take(self, use: Use) -> None:
        flag, arguments = self.table.flags[use.name], self.arguments
        arguments.unreadable.pop(flag.dest, None)
        self.unsettled.pop(flag.dest, None)
        if use.words is None:
            arguments.values[flag.dest] = arguments.defaults[flag.dest]
            arguments.written.pop(flag.dest, None)
            return
        arguments.written[flag.dest] = Written(use.location, str(use))
        arguments.values.pop(flag.dest, None)
        if word := use.unknown:
            self.unsettled[flag.dest] = Gap(Missing.VALUE, use.name, inputs_among(word.unknown))
            return
        hides_flags = has_surplus(use, flag)
        if unset := unset_variables(use.words):
            arguments.unreadable[flag.dest] = Unreadable(use.name, unset[0], use.words, hides_flags)
            return
        try:
            arguments.values[flag.dest] = convert(flag, use.words)
        except BadValue as error:
            arguments.unreadable[flag.dest] = Unreadable(use.name, error, use.words, hides_flags)

    def take_overrides(self, overrides: Mapping[Any, Any]) -> dict[Any, Any]:
        """Apply those that stand for a flag, so that what follows from them is worked out again.

        Returns the others.
        """
        rest = {}
        for key, value in overrides.items():
            name = flag_named(key)
            if name and name in self.table.flags:
                self._take(use_in_override(name, value, self.table))
            elif name and (name in self.names or declarations_of(name)):
                use = use_in_override(name, value, self.table)
                self.arguments.unknown_flags.pop(name, None)
                if use.words is not None:
                    self._take_unknown_flag(use)
            elif key in FIELDS and key not in _SET_LAST and (dest := self.table.dest_of(key)):
                self._take(Use(self.table.names_of(dest)[0], None, None))
                self.arguments.values[dest] = value
                self.arguments.written[dest] = Written(
                    None, f"overridden: {as_override(key, value)}"
                )
                if key == "virtual_pipeline_model_parallel_size":
                    self._take(Use("--num-layers-per-virtual-pipeline-stage", None, None))
            else:
                rest[key] = value
        return rest

    def take_model(self, model: Reading) -> None:
        """Let a config.json stand in for the flags that are not given."""
        values, written = self.arguments.values, self.arguments.written
        implied = {
            dest: value
            for field, value in model.values.items()
            if field not in _SET_LAST and (dest := self.table.dest_of(field))
        }
        if written.keys() & {"bf16", "fp16"}:
            implied = {dest: implied[dest] for dest in implied.keys() - {"bf16", "fp16"}}
        if not written.keys() & {"swiglu", "quick_geglu", "squared_relu"}:
            gate = (
                "quick_geglu" if model.values.get("activation_func") == "quick_gelu" else "swiglu"
            )
            values[gate] = True
        values.update({dest: value for dest, value in implied.items() if dest not in written})
        if "max_position_embeddings" not in written:
            values.pop("max_position_embeddings", None)

    def check_types(self) -> dict[str, Any]:
        """Withhold values that their field refuses. Return them by field, for the type check."""
        values, refused = self.arguments.values, {}
        if values.get("num_experts") == 0:
            values["num_experts"] = None
        for dest, value in list(values.items()):
            field = FIELDS.get(RENAMED.get(dest, dest))
            if field and (dest in self.arguments.written or value is not self.table.off[dest]):
                try:
                    values[dest] = field.shape.check(value)
                except Mismatch:
                    refused[field.name] = values.pop(dest)
        return refused

    def _meaning(self, use: Use) -> Any:
        try:
            return None if use.words is None else convert(self.table.flags[use.name], use.words)
        except BadValue:
            return use.words
