"""What there is to say about a file, beside its values."""

from collections.abc import Iterable

from moeconf.config.plain import show
from moeconf.diagnostics import Diagnostic, Location
from moeconf.gaps import Gap
from moeconf.rules.declare import Rule
from moeconf.rules.files import DUPLICATE_KEY
from moeconf.syntax.document import Document
from moeconf.syntax.limits import MOST_FINDINGS


class Remarks:
    def __init__(self) -> None:
        self.findings: list[Diagnostic] = []
        self.gaps: list[Gap] = []
        """Each makes the check partial."""
        self.notes: list[str] = []
        """Parts of the file that were taken in a way worth knowing."""

    def report(
        self,
        rule: Rule,
        message: str,
        location: Location | None,
        fields: Iterable[str] = (),
        hint: str | None = None,
    ) -> None:
        self.findings.append(rule.diagnostic(message, fields, hint, location))

    def report_duplicates(self, document: Document) -> None:
        for _, first, second in document.repeats[:MOST_FINDINGS]:
            lines = f"on line {first.location.line} and on line {second.location.line}"
            message = f"the key {show(second.key)} appears twice, {lines}"
            self.report(DUPLICATE_KEY, message, second.location, [str(second.key)])
