"""Run the language server, which an editor talks to over standard input and output."""

import argparse
import importlib.util
import sys
from collections.abc import Mapping

from moeconf.checking import Checked, check
from moeconf.cli import output
from moeconf.cli.files import check_file, environments, unchecked
from moeconf.cli.folders import is_a_model
from moeconf.cli.options import for_file
from moeconf.cli.options.upwards import BadProject, project_of
from moeconf.cli.passing_over import is_unrelated, may_be_a_parent
from moeconf.lsp import Examination, Verdict
from moeconf.readers import huggingface
from moeconf.rules.files import SHELL_SCRIPT
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader

_WHERE_OPTIONS_GO = "Options go in a `# moeconf:` comment, or in moeconf.toml."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stdio", action="store_true", help="does nothing; some editors pass it")
    parser.epilog = _WHERE_OPTIONS_GO


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("pygls") is None:
        print(
            "moeconf: the language server needs pygls: pip install 'moeconf[lsp]'", file=sys.stderr
        )
        return 1
    from moeconf.lsp.server import serve

    return serve(examine)


def examine(path: str, texts: Mapping[str, str]) -> Examination:
    """As `validate` checks a file that it finds in a folder."""
    try:
        project = project_of(path, texts)
        if project and project.excludes(path):
            return Examination()
        own = for_file(argparse.Namespace(), path, texts)
    except Refusal as refusal:
        return _refused(path, texts, refusal)
    checks = [check_file(own, path, env=env) for env in environments(own)]
    first, read = checks[0], {name for checked in checks for name in checked.sources}
    if not own.has_comment and _is_no_job(first):
        return Examination(read=read)
    has_no_launch = first.refusal is not None and first.refusal.diagnostic.code == SHELL_SCRIPT.code
    return Examination(list(map(_verdict, checks)), has_no_launch or may_be_a_parent(first), read)


def _refused(path: str, texts: Mapping[str, str], refusal: Refusal) -> Examination:
    """A fault of the project file is shown there, and in the jobs that it keeps from a check."""
    location = refusal.diagnostic.location
    is_elsewhere = isinstance(refusal, BadProject) and not (location and location.path == path)
    if is_elsewhere and _is_no_job(check(path, loader=Loader(texts))):
        return Examination()
    return Examination([_verdict(unchecked(path, refusal, texts))])


def _is_no_job(checked: Checked) -> bool:
    if any(job.launch for job in checked.jobs):
        return False
    return _is_a_models_config(checked) or is_unrelated(checked)


def _is_a_models_config(checked: Checked) -> bool:
    if not checked.path.endswith(".json"):
        return False
    if checked.opened and isinstance(checked.opened.file.document.root, dict):
        return huggingface.recognises(checked.opened.file.document)
    return is_a_model(checked.path)  # the text cannot be read, so the saved file decides


def _verdict(checked: Checked) -> Verdict:
    findings = {
        found: "\n".join([found.message, *output.advice_for(found, checked)])
        for found in output.distinct(checked)
    }
    caveats = {}
    if checked.jobs and not checked.report.complete:
        partial = f"the check is partial: {output.what_to_give(checked)}"
        caveats["partial"] = f"{partial}\nhint: {_WHERE_OPTIONS_GO}"
    if models := ", ".join(dict.fromkeys(checked.report.matched_by_name.values())):
        hint = "If the model is another, give its config.json with --model."
        caveats["assumed"] = f"the model was matched by name to {models}\nhint: {hint}"
    return Verdict(checked, findings, caveats)
