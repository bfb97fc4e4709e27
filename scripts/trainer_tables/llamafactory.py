"""Ask LlamaFactory. Its arguments derive from those of the installed transformers.

| Section | Rows |
|---|---|
| `common` | The keys of every back end |
| `bridge` | Those that the Megatron Bridge back end adds |
| `mca` | Those that mcore_adapter adds or changes. Put its `src` folder on PYTHONPATH. |
"""

import importlib
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

from moeconf.trainers.common.tables import Sections
from scripts.trainer_tables.declarations import Row, rows_of
from scripts.trainer_tables.stand_ins import importing_from

_ABSENT = ("datasets", "megatron", "mcore_adapter.models", "mcore_adapter.trainer", "peft")


def extract(path: Path) -> Sections:
    if importlib.util.find_spec("mcore_adapter") is None:
        raise SystemExit("put the folder mcore_adapter/src of alibaba/ROLL on PYTHONPATH")
    # It probes for the absent packages, and must not find the stand-ins.
    importlib.import_module("transformers.training_args_seq2seq")
    folder = path / "src" if (path / "src").is_dir() else path
    variables = {"DISABLE_VERSION_CHECK": "1", "USE_MCA": "0"}
    with importing_from(folder, _ABSENT), mock.patch.dict(os.environ, variables):
        parser = importlib.import_module("llamafactory.hparams.parser")
        adapter = importlib.import_module("mcore_adapter.training_args")
    common = _rows(parser._TRAIN_ARGS)
    return {
        "common": common,
        "bridge": _beyond(common, _rows(parser._TRAIN_MBRIDGE_ARGS)),
        "mca": _beyond(common, _rows([adapter.TrainingArguments])),
    }


def _rows(classes: Iterable[type]) -> dict[str, Row]:
    return {name: row for cls in classes for name, row in rows_of(cls).items()}


def _beyond(common: dict[str, Row], rows: dict[str, Row]) -> dict[str, Row]:
    return {name: row for name, row in rows.items() if common.get(name) != row}
