"""What a check takes for granted, and the same file read without that."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence

from moeconf.config.versions import Minor
from moeconf.jobs import FileJob
from moeconf.readers.reading import File, ListedVariables

_IN_HYDRA = r"\$\{oc\.env:\s*(\w+)"
_IN_YAML = r"\$\{(?:oc\.env:\s*)?(\w+)|\$([A-Z_]\w*)"
_NOT_A_VALUE = "<unknown>"
"""No setting takes this, so whatever a variable with it feeds is no longer judged."""
_MOST_CULPRITS = 4


def assumed_variables(file: File, jobs: Sequence[FileJob]) -> list[str]:
    """Those that were taken as unset, or from moeconf's own environment and not the target's."""
    causes = [cause for job in jobs if job.launch for cause in job.launch.script.assumed]
    unset = [cause.name for cause in causes if cause.kind != "file"]
    return list(dict.fromkeys([*unset, *_interpolated(file, jobs)]))


def _interpolated(file: File, jobs: Sequence[FileJob]) -> list[str]:
    pattern = _IN_HYDRA if jobs[0].launch else _IN_YAML
    given = {name for job in jobs for name in job.env.variables or ()}
    texts = [source.text for source in file.loader.sources.values()]
    names = ("".join(match.groups("")) for text in texts for match in re.finditer(pattern, text))
    return [name for name in names if name not in given]


def with_unknown(file: File, jobs: Sequence[FileJob], names: Iterable[str]) -> File:
    unknown = frozenset(names)
    spoilt = dict.fromkeys(unknown.intersection(_interpolated(file, jobs)), _NOT_A_VALUE)
    env = file.env
    if spoilt:
        env = dataclasses.replace(
            env, variables=ListedVariables(spoilt | dict(env.variables or {}))
        )
    return file._replace(env=env, unknown_variables=unknown, cache={})


def culprits(names: list[str], matter: Callable[[list[str]], bool]) -> list[str]:
    """A few of the names that matter. They are found by halving, since each trial reads a file."""
    if not names or not matter(names):
        return []
    if len(names) == 1:
        return names
    middle = len(names) // 2
    found = culprits(names[:middle], matter)
    if len(found) < _MOST_CULPRITS:
        found = found + culprits(names[middle:], matter)
    return found or names  # they may matter only together


def matched_models(jobs: Sequence[FileJob]) -> tuple[str, ...]:
    return tuple({job.model.entry: None for job in jobs if job.model and job.model.entry})


def without_matching(file: File) -> File:
    """A name that the user gave, in --model or the project file, still counts."""
    return file._replace(matches_by_name=False, cache={})


def assumes_release(job: FileJob) -> bool:
    return job.basis.is_assumed


def on_release(file: File, minor: Minor) -> File:
    versions = {**(file.env.versions or {}), "megatron-core": minor}
    return file._replace(env=dataclasses.replace(file.env, versions=versions))
