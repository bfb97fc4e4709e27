"""Random configs for one release: mutations and crossings of the conformance corpus, of the
examples of every release's rules, and of earlier finds."""

import contextlib
import random
from collections import defaultdict
from typing import Any

import moeconf
from moeconf.config import typecheck
from moeconf.config.catalog import other_names
from moeconf.releases import Release
from moeconf.rules import CONFIG, rules_in
from moeconf.rules.reference import examples
from tests.config.corpus import BASE, CASES

Values = dict[str, Any]

NUMBERS = (-1, 0, 0.25, 0.3, 0.5, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 31, 32, 64, 65, 128, 4096)


class Mutator:
    def __init__(self, rng: random.Random, release: Release) -> None:
        self.rng = rng
        self.fields = {
            name: field
            for name, field in release.catalog(moeconf.MLATransformerConfig).fields.items()
            if not field.extension and not name.endswith("init_method")
        }
        pairs = (examples(rule) for rule in rules_in(CONFIG) if rule.origin == "megatron")
        self.examples = [self.ported(config) for pair in pairs for config in pair or ()]
        self.seeds = [self.ported(case["config"]) for case in CASES]
        self.accepted = [
            seed
            for seed, case in zip(self.seeds, CASES, strict=True)
            if case["verdict"] == "accept"
        ]
        self.settings = defaultdict(list)
        for seed in self.seeds + self.examples:
            for name, value in seed.items():
                self.settings[name].append(value)
        self.in_play = sorted(self.settings.keys() - BASE.keys())

    def fits(self, config: Values) -> bool:
        with contextlib.suppress(typecheck.Mismatch, KeyError):
            for name, value in config.items():
                self.fields[name].shape.check(value)
            return True
        return False

    def ported(self, config: Values) -> Values:
        """As much of a config as this release takes, under the names that it uses."""
        ported = dict(BASE)
        for name, value in config.items():
            spellings = [(name, value)]
            if value == "gdn":
                spellings.append((name, "gated_delta_net"))
            elif name not in self.fields:
                with contextlib.suppress(KeyError):
                    spellings += [(other, value) for other in other_names(name)]
            ported.update([pair for pair in spellings if self.fits(dict([pair]))][:1])
        return ported

    def config(self) -> Values:
        rng = self.rng
        pool = rng.choices([self.accepted, self.seeds, self.examples], [5, 2, 3])[0]
        config = dict(rng.choice(pool))
        if rng.random() < 0.3:
            config |= rng.choice(rng.choice([self.accepted, self.examples]))
        for _ in range(rng.randint(0, 3)):
            dice = rng.random()
            if dice < 0.3:
                name = rng.choice(self.in_play)
                config[name] = rng.choice(self.settings[name])
            elif dice < 0.4 and (optional := [name for name in config if name not in BASE]):
                del config[rng.choice(optional)]
            else:
                names = config if dice < 0.65 else self.in_play if dice < 0.95 else self.fields
                name = rng.choice(list(names))
                if self.fits({name: (value := self.value(name, self.fields[name].shape, config))}):
                    config[name] = value
        return config

    def value(self, name: str, shape: typecheck.Shape, config: Values) -> Any:
        rng = self.rng
        if name == "pipeline_model_parallel_layout":
            return self.layout(config)
        match shape:
            case typecheck.Boolean():
                return rng.random() < 0.6
            case typecheck.Number():
                return rng.choice(NUMBERS)
            case typecheck.Choice():
                return rng.choice(shape.choices)
            case typecheck.AnyOf():
                return self.value(name, rng.choice(shape.options), config)
            case typecheck.ListOf():
                length = rng.choice([0, 1, 1, 2, 2, 3, min(config["num_layers"], 64)])
                entries = [self.value(name, shape.item, config) for _ in range(length)]
                return ",".join(entries) if "graph" in name and rng.random() < 0.3 else entries
            case typecheck.Record():
                keys = [key for key in shape.items if key in shape.required or rng.random() < 0.5]
                return {key: self.value(key, shape.items[key], config) for key in keys}
        return None

    def layout(self, config: Values) -> str | list[list[str]]:
        rng = self.rng
        decoders, mtp = min(config["num_layers"], 64), min(config.get("mtp_num_layers") or 0, 4)
        letters = ["E", *"t" * decoders, *"m" * mtp, "L"]
        stages = min(config.get("pipeline_model_parallel_size", 1), 8) * rng.randint(1, 3)
        for _ in range(stages - 1):
            letters.insert(rng.randint(0, len(letters)), "|")
        if rng.random() < 0.4:
            moved = letters.pop(rng.randrange(len(letters)))
            new = rng.choice([moved, moved, "", ",", "t*1", "(t)*1", "(|)*2", "m*0", "(", " ", "*"])
            letters.insert(rng.randint(0, len(letters)), new)
        text = "".join(letters)
        if rng.random() < 0.3:
            words = {"E": "embedding", "t": " Decoder", "m": "mtp", "L": "loss", "*": "encoder"}
            return [[words.get(letter, letter) for letter in stage] for stage in text.split("|")]
        return text.replace("ttt", "t*3").replace("t|t|", "(t|)*2")
