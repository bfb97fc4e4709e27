"""A whole trainer: `toy fit NAME=VALUE ...`, or YAML with those names below `toy:`."""

import functools

from moeconf.model.rollout import SCOPE
from moeconf.readers.reading import Reading
from moeconf.readers.values import Place
from moeconf.trainers.common.record import Commands, ConfigFiles, Trainer
from tests.trainers.toy.phases import declare, engine
from tests.trainers.toy.view import ToyView

FIELD_OF = {"depth": "num_layers", "width": "hidden_size", "heads": "num_attention_heads"}


def job(file, settings, locations):
    reading = Reading()
    for key, field in FIELD_OF.items():
        reading.set(field, settings[key], Place(locations[key], f"{key}: {settings[key]}"))
    settings, of_engine = dict(settings), {}
    for key, value in file.overrides.items():
        if key in ToyView.__annotations__:
            settings[key] = value
        elif key.startswith("engine."):
            of_engine[key.removeprefix("engine.")] = value
        else:
            reading.override({key: value})
    reading.gpus = settings["cards"]
    reading.views[ToyView.scope] = toy = ToyView(settings, locations)
    if "answer" in settings:
        reading.views[SCOPE] = rollout = engine(toy, of_engine)
        reading.phases = functools.partial(declare, toy, rollout)
    return [reading]


def read(file):
    settings = file.document.root["toy"]
    return job(file, settings, {key: file.document.location("toy", key) for key in settings})


def read_command(command, file):
    settings, locations = {}, {}
    for word in command.words[1:]:
        key, value = word.text.split("=")
        settings[key], locations[key] = int(value), word.location
    return job(file, settings, locations)


TRAINER = Trainer(
    "Toy",
    ConfigFiles(lambda document: document.has_section("toy"), read),
    Commands(lambda command: command.program == "toy", read_command, executables={"toy": ["fit"]}),
)
