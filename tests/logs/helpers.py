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


def traceback(exception, function="forward", statement="raise error", prefix=""):
    lines = [
        "Traceback (most recent call last):",
        '  File "/opt/Megatron-LM/pretrain_gpt.py", line 300, in <module>',
        "    pretrain(",
        f'  File "/opt/Megatron-LM/megatron/core/some.py", line 800, in {function}',
        f"    {statement}",
        "    ^^^^^^^^^^^",
        exception,
    ]
    return prefixed(prefix, lines)


def steps(count):
    line = (
        " [2026-01-02 03:04:05] iteration {:8d}/    1000 | consumed samples: 64 | lm loss: 9.1E+00"
    )
    return [line.format(step) for step in range(1, count + 1)]


GRID = "RuntimeError: world_size (8) is not divisible by expert_tensor_model_pipeline_parallel size"
NO_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. "
    "GPU 3 has a total capacity of 79.11 GiB of which 312.00 MiB is free."
)
TORCHRUN = [
    "W0102 03:04:05.678 77 api.py:900] Sending process 12 closing signal SIGTERM",
    "E0102 03:04:05.679 77 api.py:874] failed (exitcode: 1) local_rank: 3 (pid: 15) of binary: py",
    *traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
    "pretrain_gpt.py FAILED",
    "  exitcode  : 1 (pid: 15)",
    "srun: error: node7: task 0: Exited with exit code 1",
]
