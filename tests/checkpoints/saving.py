"""Small checkpoints, laid out as Megatron lays them out and written by torch itself."""

import argparse
import io
import json
import pickle
import warnings

import torch
import torch.distributed.checkpoint as dcp

TRACKER = "latest_checkpointed_iteration.txt"
TENSORS = {
    "embedding.word_embeddings.weight": torch.zeros(16, 4, dtype=torch.bfloat16),
    "decoder.layers.mlp.router.weight": torch.zeros(2, 8, 4),
}


def state(iteration=5, **arguments):
    sizes = {f"{axis}_model_parallel_size": 1 for axis in ("tensor", "pipeline", "expert")}
    return {
        "args": argparse.Namespace(**sizes | {"params_dtype": torch.bfloat16} | arguments),
        "iteration": iteration,
        "checkpoint_version": 3.0,
        "content_metadata": {"distrib_optim_sharding_type": "dp_reshardable"},
    }


def saved_bytes(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def save_entries(folder, entries):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(entries, checkpoint_id=folder, planner=planner, no_dist=True)


def save_distributed(folder, common=None, in_shards=False, tensors=TENSORS):
    """Megatron 0.19 moved the common state into the shards."""
    common = state() if common is None else common
    entries = {**tensors, "rng_state/shard_0.0_1.1": [0]}
    save_entries(folder, entries | ({"common_state/shard_0_1": [common]} if in_shards else {}))
    if not in_shards:
        torch.save(common, folder / "common.pt")
    description = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    (folder / "metadata.json").write_text(json.dumps(description))
    return folder


def save_plain(folder, ranks=("00",), **arguments):
    for rank in ranks:
        (folder / f"mp_rank_{rank}").mkdir(parents=True)
        model = TENSORS | {"linear._extra_state": None}
        path = folder / f"mp_rank_{rank}" / "model_optim_rng.pt"
        torch.save(state(**arguments) | {"model": model}, path)
    return folder


def save_root(root, step=5, **options):
    save_distributed(root / f"iter_{step:07d}", state(step), **options)
    (root / TRACKER).write_text(str(step))
    return root


def save_train_state(path, step, **others):
    counters = {"step": torch.tensor(step), "do_train": torch.tensor(True)}
    torch.save(counters | {name: torch.tensor(value) for name, value in others.items()}, path)


def edit_index(folder, change):
    index = pickle.loads((folder / ".metadata").read_bytes())
    change(index)
    (folder / ".metadata").write_bytes(pickle.dumps(index))
