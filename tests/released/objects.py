"""One of each kind of object that users pickle, made through public interfaces alone."""

import dataclasses

import moeconf
from moeconf import Environment, load, validate

SIZES = {"num_layers": 4, "hidden_size": 64, "num_attention_heads": 4}
MOE = SIZES | {"num_moe_experts": 8, "add_bias_linear": False}
FLAGS = (
    "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --num-experts 8 --seq-length 16 "
    "--max-position-embeddings 16 --micro-batch-size 1 --disable-bias-linear"
)
ENV = Environment(gpus=8, device="h100", versions={"torch": "2.9"}, variables={"NAME": "1"})


@dataclasses.dataclass(kw_only=True)
class Subclass(moeconf.MoEConfig):
    name: str = "run"


def configs():
    return {
        "ModelParallelConfig": moeconf.ModelParallelConfig(tensor_model_parallel_size=2),
        "TransformerConfig": moeconf.TransformerConfig(**SIZES, wide_residual={"num_streams": 2}),
        "MLATransformerConfig": moeconf.MLATransformerConfig(**SIZES),
        "MoEConfig": moeconf.MoEConfig(**MOE, init_method={"std": 0.5}),
        "subclass": Subclass(**MOE, name="mine"),
        "for a target": load(MOE, env=ENV),
        "from flags": load({"MODEL_ARGS": _as_mapping(FLAGS), "ENV_VARS": {"NAME": 1}}),
    }


def others():
    error = validate(MOE | {"moe_token_dispatcher_type": "altoall"}).errors[0]
    located = dataclasses.replace(error, location=moeconf.Location("model.yaml", 3, 1))
    return {
        "Environment": ENV,
        "Diagnostic": located,
        "Report": validate(MOE, env=ENV),
        "ConfigError": moeconf.ConfigError([located]),
        "ConfigWarning": moeconf.ConfigWarning(located),
    }


def _as_mapping(flags):
    pairs = (f"--{flag}".split() for flag in flags.split("--")[1:])
    return {name: int(value[0]) if value else True for name, *value in pairs}
