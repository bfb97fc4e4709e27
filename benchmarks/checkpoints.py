"""Time the reading of a large checkpoint's index, beside torch's own reading of it.

    python benchmarks/checkpoints.py [--layers 58]

The index is that of 256 experts a layer with a fully reshardable optimizer, written with torch's
classes. It holds every rank's plan too, as those of Megatron 0.16 to 0.19 do.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

EXPERTS, EXPERTS_OF_A_RANK = 256, 4
STATES = ("", "optimizer.state.param.", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.")
READERS = {
    "moeconf": (
        "from moeconf.readers.checkpoints.index import read_index\n"
        "from moeconf.syntax.loader import Loader",
        "read_index(path, Loader())",
    ),
    "torch": ("import pickle, torch.distributed.checkpoint", "pickle.load(open(path, 'rb'))"),
}
MEASURE = """
import re, sys, time
{}
path, start = sys.argv[1], time.process_time()
result = {}
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.process_time() - start, int(peak) / 1024)
"""


def write_index(path, layers):
    import torch
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint import planner
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    entries, places, plans = {}, {}, []
    for layer in range(layers):
        for first in range(0, EXPERTS, EXPERTS_OF_A_RANK):
            shard, items = f"__{len(plans)}_0.distcp", []
            for state in STATES:
                for name, rows in ("linear_fc1", (0, 2048)), ("linear_fc2", (0,)):
                    key = f"{state}decoder.layers.{layer}.mlp.experts.experts.{name}.weight"
                    size = torch.Size([EXPERTS, 2048 * len(rows), 7168])
                    properties = dcp.TensorProperties(torch.bfloat16)
                    entry = entries.setdefault(key, dcp.TensorStorageMetadata(properties, size, []))
                    for expert in range(first, first + EXPERTS_OF_A_RANK):
                        for row in rows:
                            offsets = torch.Size([expert, row, 0])
                            chunk = dcp.ChunkStorageMetadata(offsets, torch.Size([1, 2048, 7168]))
                            index = dcp.MetadataIndex(key, offsets, len(entry.chunks))
                            entry.chunks.append(chunk)
                            places[index] = _StorageInfo(shard, len(items) * 2**25, 2**25)
                            data = planner.TensorWriteData(
                                chunk, dcp.TensorProperties(torch.bfloat16), torch.Size([*size])
                            )
                            own = dcp.MetadataIndex(key, [*offsets])
                            kind = planner.WriteItemType.SHARD
                            items.append(planner.WriteItem(own, kind, tensor_data=data))
            plans.append(planner.SavePlan(items))
    index = dcp.Metadata(entries, storage_data=places)
    index.all_local_plans = plans
    path.write_bytes(pickle.dumps(index))
    return len(places)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=58)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, ".metadata")
        chunks = write_index(path, parser.parse_args().layers)
        print(f"{chunks:,} chunks, {path.stat().st_size / 1e6:.0f} MB")
        for name, code in READERS.items():
            command = [sys.executable, "-c", MEASURE.format(*code), path]
            seconds, peak = map(float, subprocess.check_output(command).split())
            print(f"{name:8} {seconds:6.1f} s {peak:6.0f} MiB")


if __name__ == "__main__":
    main()
