"""Whether a file is worth scanning as a log. What the scan finds then decides."""

import re

_NAME = r"(?i)\.(log|out|err|stdout|stderr|[oe]\d+)(\.\d+|\.txt)?$"
_ANYWHERE = (
    *(b" ....", b"Traceback (most", b"Error", b"Exception", b"error: ", b"Killed", b" pid="),
    *(b"[rank", b"[default", b"INFO", b"WARN", b" iteration ", b"config:", b"Arguments("),
    *(b"Could not ", b"{'", b"out of memory", b"exitcode", b"oom"),
)
_TIME = rb"\d\d:\d\d:\d\d"


def is_named_as_a_log(path: str) -> bool:
    return re.search(_NAME, path) is not None


def has_marks_of_a_log(head: bytes) -> bool:
    head = head.replace(b"\0", b"")  # UTF-16
    return any(mark in head for mark in _ANYWHERE) or re.search(_TIME, head) is not None
