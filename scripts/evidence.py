"""The data in evidence/, which its README describes."""

import json
from pathlib import Path
from typing import Any

EVIDENCE = Path(__file__).parents[1] / "evidence"


def rows_of(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text("utf-8-sig").splitlines()
    return [json.loads(line) for line in lines if line.strip()]
