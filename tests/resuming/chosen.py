"""The cases that real Megatron is asked about in every run, each with the findings that it gets."""

from tests.resuming.cases import EP, ETP, MLA, OVERLAP, PP, RESHARDABLE, TP, Case

FINETUNE, NO_OPTIMIZER = "--finetune", "--no-load-optim"
OWN_SCHEDULE = "--override-opt_param-scheduler"
PLAIN, GROUPED, LOCAL = "--ckpt-format torch", "--moe-grouped-gemm", "--transformer-impl local"
LENIENT, STRICT = "--dist-ckpt-strictness log_all", "--dist-ckpt-strictness raise_all"
BUCKETS = f"{OVERLAP} --ddp-bucket-size 10000"
SHARED = "--moe-shared-expert-intermediate-size 32"
EP_2 = f"{EP} 2 @2"


def _loads(saved, *rows):
    return [(Case(saved, changed), set(codes.split())) for changed, codes in rows]


CHOSEN = [
    *_loads(
        {},
        ({}, ""),
        ({"layout": "@2"}, ""),
        ({"batch": "--micro-batch-size 2"}, ""),
        ({"optimizer": RESHARDABLE}, ""),
        ({"dtype": "--bf16 --grad-reduce-in-bf16"}, ""),
        ({"buckets": OVERLAP}, ""),
        ({"format": PLAIN}, "CKP020"),
        ({"strictness": "--dist-ckpt-strictness return_all"}, "CKP024"),
        ({"strictness": STRICT, "loading": FINETUNE}, "CKP025"),
        ({"depth": "--num-layers 4"}, "CKP030"),
        ({"attention": "--num-attention-heads 2"}, "CKP030"),
        ({"attention": "--num-attention-heads 2", "loading": FINETUNE}, "CKP036"),
        ({"width": "--hidden-size 64", "loading": FINETUNE}, "CKP031"),
        ({"experts": "--num-experts 8"}, "CKP031"),
        ({"experts": "--num-experts 8", "loading": "--use-checkpoint-args"}, ""),
        ({"activation": ""}, "CKP031"),
        ({"qk_norm": "--qk-layernorm"}, "CKP032"),
        ({"pattern": "--moe-layer-freq [1,1]"}, "CKP032"),
        ({"modules": LOCAL}, "CKP032"),
        ({"shared": SHARED, "strictness": LENIENT, "loading": FINETUNE}, "CKP032"),
        ({"qk_norm": "--qk-layernorm", "strictness": LENIENT, "loading": FINETUNE}, "CKP033"),
        ({"output": "", "loading": NO_OPTIMIZER}, "CKP034"),
        ({"vocabulary": "--vocab-size 250", "loading": FINETUNE}, "CKP035"),
        ({"vocabulary": "--vocab-size 250"}, "CKP035 CKP044"),
        ({"router": "--moe-router-score-function sigmoid"}, "CKP036"),
        ({"optimizer": ""}, "CKP041"),
        ({"layout": f"{PP} @2"}, "CKP043"),
        ({"layout": f"{TP} @2", "loading": NO_OPTIMIZER}, ""),
        ({"layout": EP_2}, "CKP043"),
        ({"dtype": "--fp16"}, "CKP044"),
        ({"buckets": BUCKETS}, "CKP044"),
        ({"modules": GROUPED}, "CKP045"),
        ({"rate": "--lr 1e-4", "loading": OWN_SCHEDULE}, "CKP048"),
        ({"saving": "--no-save-optim"}, "CKP049"),
        ({"saving": "--no-save-rng"}, "CKP050"),
        ({"rate": "--lr 1e-4", "loading": NO_OPTIMIZER}, ""),
        ({"length": "--train-iters 20"}, "CKP060"),
        ({"length": "--train-iters 20", "loading": OWN_SCHEDULE}, ""),
        ({"length": "--train-samples 80"}, ""),
        ({"batch": "--global-batch-size 4"}, "CKP060"),
        ({"rate": "--weight-decay 0.1", "loading": "--use-checkpoint-opt_param-scheduler"}, ""),
        ({"rate": "--adam-beta2 0.95"}, "CKP061"),
        ({"length": "--train-iters 2", "loading": OWN_SCHEDULE}, "CKP062"),
    ),
    *_loads(
        {"layout": EP_2},
        ({}, ""),
        ({"layout": f"{ETP} 2 @2"}, "CKP045"),
        ({"layout": ""}, "CKP043"),
        (
            {"layout": "@2", "loading": "--use-checkpoint-args --use-mp-args-from-checkpoint-args"},
            "",
        ),
    ),
    *_loads(
        {"optimizer": RESHARDABLE},
        ({"layout": f"{PP} @2"}, ""),
        ({"layout": f"{TP} @2"}, ""),
        ({"layout": EP_2}, "CKP046"),
        ({"modules": GROUPED, "dtype": "--fp16"}, ""),
        ({"qk_norm": "--qk-layernorm", "strictness": LENIENT}, "CKP033 CKP047"),
    ),
    *_loads(
        {"optimizer": "", "attention": MLA, "mtp": "--mtp-num-layers 1"},
        ({"layout": f"{PP} @2"}, ""),
        ({"mtp": "--mtp-num-layers 2"}, "CKP032"),
        ({"attention": f"{MLA} --v-head-dim 16"}, "CKP031"),
        ({"dtype": ""}, "CKP041"),
    ),
    *_loads(
        {"format": PLAIN},
        ({"format": "", "layout": "@2"}, ""),
        ({"layout": f"{PP} @2", "loading": FINETUNE}, "CKP023"),
        ({"vocabulary": "--vocab-size 250", "loading": FINETUNE}, "CKP031"),
        ({"modules": GROUPED, "loading": FINETUNE}, "CKP033"),
        ({"optimizer": ""}, "CKP041"),
    ),
    *_loads(
        {"format": PLAIN, "saving": "--no-save-optim --no-save-rng"},
        ({"loading": "--no-load-rng"}, "CKP040"),
        ({"loading": NO_OPTIMIZER}, "CKP050"),
        ({"loading": f"{NO_OPTIMIZER} --no-load-rng"}, ""),
    ),
]
