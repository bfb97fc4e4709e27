"""Bytes that one layer keeps for backward, under each memory option.

python -m benchmarks.layer_memory [FILE] [--tokens N]
"""

import argparse
import copy
import gc
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moeconf
from moeconf_kernels.layer import MoELayer, build_moe_layer
from moeconf_kernels.layer.machine import default_device

OPTIONS: dict[str, dict[str, Any]] = {"nothing": {}}
for name in "moe_act", "shared_experts", "moe":
    OPTIONS[f"recompute `{name}`"] = {
        "recompute_granularity": "selective",
        "recompute_modules": [name],
    }
for name in "expert_fc1", "moe_act":
    OPTIONS[f"offload `{name}`"] = {
        "fine_grained_activation_offloading": True,
        "offload_modules": [name],
    }


class Kept(NamedTuple):
    device: int
    host: int


class _Allocations(TorchDispatchMode):
    """Watches every storage that an op allocates, without keeping any alive."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[StorageWeakRef, int] = {}
        self.on_host: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        # When the device is the CPU, only the request tells a copy for the host from any other.
        asked = op in (torch.ops.aten._to_copy.default, torch.ops.aten.empty.memory_format)
        to_host = asked and (kwargs or {}).get("device") == torch.device("cpu")
        given = {
            StorageWeakRef(t.untyped_storage()) for t in tree_leaves(args) if torch.is_tensor(t)
        }
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if StorageWeakRef(storage := tensor.untyped_storage()) in given:
                continue
            self.sizes[StorageWeakRef(storage)] = storage.nbytes()
            if to_host and tensor.dim() == 1 and tensor.is_floating_point():
                self.on_host.add(StorageWeakRef(storage))
        return result


def kept_bytes(layer: MoELayer, x: torch.Tensor) -> Kept:
    """What a forward pass leaves alive, its input included, besides its output and the weights."""
    with _Allocations() as seen:
        y = layer(x.detach().requires_grad_().clone())
    gc.collect(0)
    output = StorageWeakRef(y.untyped_storage())
    alive = {ref: n for ref, n in seen.sizes.items() if not ref.expired() and ref != output}
    host = sum(size for ref, size in alive.items() if ref in seen.on_host)
    return Kept(sum(alive.values()) - host, host)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parents[1] / "configs" / "deepseek-v2-lite.yaml"
    parser.add_argument("file", nargs="?", default=default)
    parser.add_argument("--tokens", type=int, default=16384)
    args = parser.parse_args()
    config, device = moeconf.load(args.file), default_device()
    backends = ["triton", "torch"] if device.type == "cuda" else ["torch"]
    print(f"| option | {' | '.join(f'{name}, MiB' for name in backends)} |")
    print("|---" * (1 + len(backends)) + "|")
    for label, edit in OPTIONS.items():
        cells = []
        for backend in backends:
            variant = copy.copy(config)
            alone = {"expert_model_parallel_size": 1, "expert_tensor_parallel_size": 1}
            vars(variant).update(alone | edit, moe_backend=backend)
            layer = build_moe_layer(variant, device)
            x = torch.randn(args.tokens, config.hidden_size).to(layer.router.weight)
            kept = kept_bytes(layer, x)
            on_host = f" (+ {kept.host / 2**20:.0f} on the host)" if kept.host else ""
            cells.append(f"{kept.device / 2**20:.0f}{on_host}")
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
