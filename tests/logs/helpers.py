"""Logs as Megatron and its launchers write them."""

from moeconf import Environment
from moeconf.checking import check
from moeconf.flags.stored import stored_tables
from tests.readers.helpers import write

JOB = {
    "num_layers": 8,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "seq_length": 2048,
    "max_position_embeddings": 2048,
    "micro_batch_size": 1,
    "global_batch_size": 64,
    "padded_vocab_size": 32000,
    "num_experts": 8,
    "moe_ffn_hidden_size": 512,
    "moe_aux_loss_coeff": 0.01,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": True,
    "expert_model_parallel_size": 4,
    "add_bias_linear": False,
    "swiglu": True,
    "bf16": True,
    "rank": 0,
    "world_size": 8,
    "data_parallel_size": 8,
}


def row(name, value):
    return f"  {name} {'.' * (48 - len(name))} {value}"


def table(minor="0.20", without=(), **changes):
    """The lines of a whole table."""
    values = stored_tables()[minor]["defaults"] | JOB | changes
    rows = [row(name, value) for name, value in sorted(values.items()) if name not in without]
    return [f"{'-' * 24} arguments {'-' * 24}", *rows, f"{'-' * 20} end of arguments {'-' * 21}"]


def prefixed(prefix, lines):
    return [prefix + line for line in lines]


def checked(folder, lines, name="job.log", *, overrides=None, model=None, **env):
    content = lines if isinstance(lines, bytes) else "\n".join(lines) + "\n"
    path = write(folder, content, name)
    return check(path, env=Environment(**env), overrides=overrides, model=model)
