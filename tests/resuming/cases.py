"""Pairs of launches, of which the first saves and the second loads: some chosen, others drawn."""

import random
from typing import NamedTuple

from tests.resuming.launch import Launch

BASE = (
    "--hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 64 --seq-length 16 "
    "--max-position-embeddings 16 --micro-batch-size 1 --global-batch-size 8 --lr 1e-3 "
    "--tokenizer-type NullTokenizer --vocab-size 100 --mock-data --eval-iters 0 --eval-interval 10 "
    "--no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion "
    "--no-persist-layer-norm --moe-token-dispatcher-type alltoall"
)
TP, PP = "--tensor-model-parallel-size 2 --sequence-parallel", "--pipeline-model-parallel-size 2"
EP, ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
SHARDED = "--use-distributed-optimizer"
RESHARDABLE = f"{SHARDED} --dist-ckpt-optim-fully-reshardable"
MLA = "--multi-latent-attention --rope-type rope --kv-lora-rank 8 --qk-head-dim 8 --v-head-dim 8"
OVERLAP = "--overlap-grad-reduce"
FEATURES = {
    "experts": ["--num-experts 4", "--num-experts 2", "--num-experts 8", ""],
    "activation": ["--swiglu", "--quick-geglu", "--squared-relu", ""],
    "bias": ["--disable-bias-linear", "--disable-bias-linear --add-qkv-bias", ""],
    "positions": [
        "--position-embedding-type rope",
        "--position-embedding-type rope --rotary-base 500000",
        "--position-embedding-type none",
        "",
        "--max-position-embeddings 32",
    ],
    "norm": ["--normalization RMSNorm", "", "--normalization RMSNorm --norm-epsilon 1e-6"],
    "output": ["--untie-embeddings-and-output-weights", ""],
    "depth": ["--num-layers 2", "--num-layers 4"],
    "width": ["", "--hidden-size 64", "--ffn-hidden-size 128", "--moe-ffn-hidden-size 32"],
    "attention": [
        "",
        "--num-attention-heads 2",
        "--kv-channels 16",
        "--group-query-attention --num-query-groups 2",
        "--attention-output-gate",
        MLA,
        f"{MLA} --q-lora-rank 16",
    ],
    "qk_norm": ["", "--qk-layernorm"],
    "vocabulary": [
        "",
        "--vocab-size 120",
        "--vocab-size 128",
        "--vocab-size 250",
        "--make-vocab-size-divisible-by 16",
    ],
    "pattern": ["", "--moe-layer-freq 2", "--moe-layer-freq [1,1]", "--moe-layer-freq [0,1]"],
    "shared": [
        "",
        "--moe-shared-expert-intermediate-size 32",
        "--moe-shared-expert-intermediate-size 64",
        "--moe-shared-expert-intermediate-size 32 --moe-shared-expert-gate",
    ],
    "router": [
        "",
        "--moe-router-topk 1 --moe-router-pre-softmax",
        "--moe-router-score-function sigmoid",
        "--moe-router-score-function sigmoid --moe-router-enable-expert-bias",
    ],
    "mtp": ["", "--mtp-num-layers 1", "--mtp-num-layers 2"],
    "modules": ["", "--moe-grouped-gemm", "--transformer-impl local"],
    "dtype": ["--bf16", "", "--fp16", "--bf16 --grad-reduce-in-bf16"],
    "optimizer": [SHARDED, RESHARDABLE, ""],
    "buckets": [
        "",
        OVERLAP,
        f"{OVERLAP} --ddp-bucket-size 10000",
        f"{OVERLAP} --ddp-bucket-size 30000",
        f"{OVERLAP} --ddp-num-buckets 3",
    ],
    "format": ["", "--ckpt-format torch"],
    "layout": [
        "",
        "@2",
        f"{TP} @2",
        f"{TP} {ETP} 1 @2",
        f"{TP} {ETP} 1 {EP} 2 @2",
        f"{EP} 2 @2",
        f"{ETP} 2 @2",
        f"{PP} @2",
        f"{PP} --num-layers-per-virtual-pipeline-stage 1 @2",
        f"{PP} --decoder-first-pipeline-num-layers 1 @2",
        f"{EP} 2 @4",
        f"{EP} 4 @4",
        f"{PP} {EP} 2 @4",
        "--pipeline-model-parallel-size 4 @4",
    ],
    "length": ["--train-iters 10", "--train-iters 20", "--train-iters 2", "--train-samples 80"],
    "batch": ["", "--global-batch-size 4", "--micro-batch-size 2"],
    "rate": [
        "",
        "--lr 1e-4",
        "--min-lr 1e-5",
        "--lr-warmup-fraction 0.1",
        "--lr-decay-style cosine",
        "--decoupled-lr 1e-4",
        "--weight-decay 0.1",
        "--adam-beta2 0.95",
    ],
    "seed": ["", "--seed 7", "--data-parallel-random-init"],
    "saving": ["", "--no-save-optim", "--no-save-rng"],
    "loading": [
        "",
        "--no-load-optim",
        "--no-load-optim --no-load-rng",
        "--no-load-rng",
        "--finetune",
        "--override-opt_param-scheduler",
        "--use-checkpoint-opt_param-scheduler",
        "--use-checkpoint-args",
        "--use-checkpoint-args --use-mp-args-from-checkpoint-args",
        "--auto-detect-ckpt-format",
        "--ckpt-fully-parallel-load",
    ],
    "strictness": [
        "",
        *(
            f"--dist-ckpt-strictness {kind}"
            for kind in ("log_all", "log_unexpected", "raise_unexpected", "raise_all", "return_all")
        ),
    ],
}
"""The first choice of each is the usual one. `@2` stands for two GPUs."""
_OF_LOADING = ("loading", "strictness")
_OFTEN = ["layout"] * 5 + ["optimizer", "modules", "format"] * 2


class Case(NamedTuple):
    """The features in which the first launch is not the usual, and in which the second differs."""

    saved: dict[str, str]
    changed: dict[str, str]

    def __str__(self):
        saved, changed = (
            " ".join(flags or f"no {feature}" for feature, flags in each.items()) for each in self
        )
        return f"{saved or 'usual'} -> {changed or 'same'}"

    def saving(self, folder):
        return _launch(self.saved, f"--save {folder} --save-interval 2 --exit-interval 2")

    def loading(self, folder):
        return _launch(self.saved | {"saving": ""} | self.changed, f"--load {folder}")


def _launch(features, added):
    chosen = {feature: choices[0] for feature, choices in FEATURES.items()} | features
    chosen["layout"], _, gpus = chosen["layout"].partition("@")
    return Launch(" ".join([BASE, *filter(None, chosen.values()), added]), int(gpus or 1))


def drawn(seed, loads_per_save=8):
    """Cases without end."""
    rng = random.Random(seed)
    features = [*(name for name in FEATURES if name not in _OF_LOADING), *_OFTEN]

    def choices(names):
        return {name: rng.choice(FEATURES[name]) for name in names}

    while True:
        saved = choices(rng.sample(features, rng.randint(1, 7)))
        if "pipeline" in saved.get("layout", ""):
            saved["depth"] = "--num-layers 4"
        for _ in range(loads_per_save):
            names = rng.sample(features, rng.choice([1, 1, 2]))
            names += ["loading"] * (rng.random() < 0.5) + ["strictness"] * (rng.random() < 0.15)
            yield Case(saved, choices(names))
