"""The trainers' measured losses, and what a declared loss comes to at the same sizes."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from moeconf.model.blocks.ends import _trainers_loss

EVIDENCE = Path(__file__).parents[2] / "evidence"


def measured_rows(trainer):
    """A parameter for each line that scripts/measure_losses printed."""
    rows = map(json.loads, (EVIDENCE / f"losses-{trainer}.jsonl").read_text().splitlines())
    return [pytest.param(r, id=f"{r['case']}-{r['tokens']}-{r['vocabulary']}") for r in rows]


def estimated_peak(loss, row):
    kept, moments = [], []
    sheet = SimpleNamespace(
        c=SimpleNamespace(
            vocab_size=row["vocabulary"],
            make_vocab_size_divisible_by=1,
            tensor_model_parallel_size=1,
        ),
        tokens=row["tokens"],
        tp=1,
        item=2,
        keep=lambda name, size: kept.append(size),
        scratch=lambda name, size: moments.append(size),
    )
    _trainers_loss(sheet, loss)
    return sum(kept) + max(moments)
