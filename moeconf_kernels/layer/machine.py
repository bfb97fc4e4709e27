"""What this machine offers."""

import importlib.util
import os

import torch

from moeconf import Environment, TransformerConfig
from moeconf.model.backend import Backend, choose_backend


def default_device() -> torch.device:
    """torch's default device if that is an accelerator, else the current GPU, else the CPU."""
    if (chosen := torch.get_default_device()).type not in ("cpu", "meta"):
        return chosen
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def backend_on(device: torch.device, config: TransformerConfig) -> Backend:
    return choose_backend(config, environment_of(device))


def environment_of(device: torch.device) -> Environment:
    name = device.type
    if name == "cuda" and torch.version.hip is None:
        name = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    variables = {"TRITON_INTERPRET": os.environ.get("TRITON_INTERPRET", "0")}
    return Environment(device=name, versions={"triton": _triton_version()}, variables=variables)


def _triton_version() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return None
    import triton  # its distribution goes by several names, so ask the module

    return str(triton.__version__)
