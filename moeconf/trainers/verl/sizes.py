"""A job's sequence length, batches and GPUs."""

from moeconf.config.declare import PositiveInt
from moeconf.readers.values import Place
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.verl.roles import (
    PROMPT_LENGTH,
    RESPONSE_LENGTH,
    SAMPLES,
    SFT,
    SFT_LENGTH,
    Role,
)


def read_batches(keys: Keys, role: Role) -> None:
    if role is SFT:
        keys.copy("seq_length", SFT_LENGTH)
    else:
        with keys.making("seq_length"):
            length = keys.get(PROMPT_LENGTH, PositiveInt) + keys.get(RESPONSE_LENGTH, PositiveInt)
            keys.set("seq_length", length, RESPONSE_LENGTH)
    with keys.making("micro_batch_size", "max_tokens_per_gpu"):
        if keys.get(role.dynamic, bool):
            keys.set("micro_batch_size", 1)
            keys.copy("max_tokens_per_gpu", role.tokens)
        else:
            keys.copy("micro_batch_size", role.micro_batch)
    if role.batch:
        with keys.making("global_batch_size"):
            samples = 1 if role is SFT else keys.get(SAMPLES, PositiveInt)
            keys.set("global_batch_size", keys.get(role.batch, PositiveInt) * samples, role.batch)


def read_gpus(keys: Keys, role: Role) -> None:
    command = keys.launch.command
    sizes = ("trainer.nnodes", "trainer.n_gpus_per_node")
    location = keys.place_of(sizes[0]).location or keys.place_of(sizes[1]).location
    if role is SFT and not (command and "_ray" in command.program):
        return  # torchrun starts it
    if command is None and keys.file.path and location is None:
        return  # a command line may well add them
    with keys.making():
        is_given = keys.file.env.gpus is not None
        nodes, per_node = (keys.get(key, PositiveInt, quiet=is_given) for key in sizes)
        keys.reading.gpus = nodes * per_node
        keys.reading.places["gpus"] = Place(location, f"trainer: {nodes} x {per_node} GPUs")
