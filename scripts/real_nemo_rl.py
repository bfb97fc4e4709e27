"""NeMo-RL's own loader and model set-up, imported from a checkout without Ray, torch or Megatron.

They need the real Hydra, so use them in a function that `real_hydra.with_hydra` runs.
"""

import contextlib
import dataclasses
import importlib
import io
import logging
import os
import types
import typing
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import typing_extensions

from moeconf.readers.values import FIELDS
from scripts.trainer_tables.stand_ins import StandIn, importing_from

Answer = dict[str, Any]
"""The merged files as `tree`. Then the policy's `fields`, or the `error` and its `stage`."""

_ABSENT = """
    PIL absl accelerate aiohttp datasets fastapi httpx huggingface_hub math_verify matplotlib
    megatron mlflow modelopt nccl nemo_automodel numpy pandas prometheus_client psutil pybase64
    pynvml ray requests rich scipy soundfile swanlab tensordict tensorrt_llm torch torchdata tqdm
    transfer_queue transformers urllib3 uvicorn vllm wandb zmq zstandard
""".split()  # noqa: SIM905
_VERSIONS = {"torch": "2.11.0", "transformers": "5.8.1"}
_BRIDGE_CLASSES = (
    "ConfigContainer",
    "DistributedDataParallelConfig",
    "OptimizerConfig",
    "TrainingConfig",
)
_INHERITED = object()

_Provider = dataclasses.make_dataclass(
    "Provider",
    [(name, Any, _INHERITED) for name in FIELDS],
    namespace={"finalize": lambda self: None, "__post_init__": lambda self: None},
)
"""In place of Bridge's provider, so that what NeMo-RL sets stands out."""


@contextlib.contextmanager
def imported_from(checkout: Path) -> Iterator[None]:
    logging.disable()
    with (
        importing_from(checkout, _ABSENT),
        # Before Python 3.12, pydantic takes only this TypedDict.
        mock.patch.object(typing, "TypedDict", typing_extensions.TypedDict),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        for package, version in _VERSIONS.items():
            importlib.import_module(package).__version__ = version
        yield


def answers(checkout: Path, runs: list[tuple[Path, list[str]]]) -> list[Answer]:
    """For each config and its overrides."""
    with imported_from(checkout):
        return [_answer(path, overrides) for path, overrides in runs]


def _answer(path: Path, overrides: list[str]) -> Answer:
    answer: Answer = {"stage": "load"}
    try:
        config = load(path)
        answer["tree"] = as_written(config)
        policy = resolved(config, overrides)["policy"]
        answer["stage"] = "other engine"
        if policy["megatron_cfg"]["enabled"]:
            answer["stage"] = "set-up"
            fields = set_up(policy)
            return {"tree": answer["tree"], "fields": fields}
    except Exception as error:
        answer["error"] = type(error).__name__
    return answer


def load(path: Path) -> Any:
    """A file merged with its parents, as OmegaConf's object."""
    loader = importlib.import_module("nemo_rl.utils.config")
    loader.register_omegaconf_resolvers()
    return loader.load_config(path)


def as_written(config: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.to_container(config)


def resolved(config: Any, overrides: list[str]) -> Any:
    """The values that an example program goes on with. The overrides change `config`."""
    from omegaconf import OmegaConf

    if overrides:
        importlib.import_module("nemo_rl.utils.config").parse_hydra_overrides(config, overrides)
    return OmegaConf.to_container(config, resolve=True)


def set_up(policy: dict[str, Any]) -> dict[str, Any]:
    """The fields that NeMo-RL gives Megatron for a `policy`, `value` or `teacher` section."""
    setup = importlib.import_module("nemo_rl.models.megatron.setup")
    policy["megatron_cfg"]["train_iters"] = 1  # each algorithm works this out first
    provider = _Provider()
    for name in policy["megatron_cfg"]:
        if name.startswith(("freeze_", "radio_")):  # only multimodal providers have these
            setattr(provider, name, _INHERITED)
    replaced: dict[str, Any] = dict.fromkeys(_BRIDGE_CLASSES, types.SimpleNamespace) | {
        "load_model_config": lambda _: (provider, None),
        "_patch_hf_config_double_instantiation": lambda: None,
        "set_cuda_graph_modules": lambda model, names: setattr(model, "cuda_graph_modules", names),
        "AttnBackend": _Names(),
        "InferenceCudaGraphScope": _Names(),
    }
    dtype = getattr(setup.torch, policy["precision"])
    with (
        mock.patch.multiple(setup, **replaced),
        mock.patch("nemo_rl.models.megatron.router_replay._install_missing_route_fallback_patch"),
        mock.patch("os.path.exists", return_value=True),
        mock.patch.dict(os.environ),
    ):
        config, _ = setup.setup_model_config(policy, 0, dtype, "model", "checkpoint")
    fields = {"global_batch_size": config.train.global_batch_size}
    for section in (config.optimizer, config.ddp, config.model):
        for name, value in vars(section).items():
            if value is not _INHERITED:
                fields[name] = value.__name__ if isinstance(value, StandIn) else value
    return fields


class _Names(dict[str, str]):
    """In place of an enum of Megatron's."""

    def __missing__(self, name: str) -> str:
        return name
