"""Write the checkpoints in this folder. Run it in a checkout of 0.2.0, with megatron-core 0.20.1:

    TRITON_INTERPRET=1 PYTHONPATH=. python THIS_FILE

Do not run it again to pass a test.
"""

import runpy
import shutil
import tempfile
from pathlib import Path

import torch

from tests.megatron_experts.layers import build, megatron_config, one_rank

HERE = Path(__file__).parent
SIZES = {"hidden_size": 16, "moe_ffn_hidden_size": 12, "bf16": True, "params_dtype": torch.bfloat16}
BUCKETS = {"one_bucket": {}, "several_buckets": {"overlap_grad_reduce": True, "bucket_size": 500}}


def main():
    Run = runpy.run_path(str(HERE.parent / "training.py"))["Run"]
    stored = {}
    for name, settings in BUCKETS.items():
        run = Run(build(megatron_config(**SIZES), fused=True), **settings)
        assert type(run.layer.experts).__name__ == "FusedExperts"
        run.train()
        with tempfile.TemporaryDirectory() as folder:
            run.save(folder)
            shutil.make_archive(str(HERE / name), "zip", folder)
        stored[name] = run.optimizer_state()
    plain = Run(build(megatron_config(**SIZES), fused=True), distributed=False)
    plain.train()
    stored["model"], stored["optimizer"] = plain.layer.state_dict(), plain.optimizer.state_dict()
    torch.save(stored, HERE / "states.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as world, one_rank(world):
        main()
