"""Record what a release offers and stores. Only that release's own code may run this:

    git worktree add ../released 8f8ebeb
    cp -r tests/released ../released/tests/
    cd ../released && TRITON_INTERPRET=1 python -m tests.released.record 0.2.0

Then copy tests/released/0.2.0 back. A file that exists already is kept.
"""

import importlib
import inspect
import json
import pickle
import shutil
import sys

import torch

import moeconf
from tests.released import interface, layers, objects
from tests.released.interface import HERE

DOCUMENTED_ATTRIBUTES = {
    "layer": "config layer_number batch_first plan groups router experts shared_experts latent",
    "layer.experts": "w1 w2 b1 b2 as_global as_local",
    "layer.groups": "ep etp replicas sequence",
    "layer.plan": "backend dispatcher recompute offload reasons notes device_type kernels fp8",
    "layer.statistics()": "losses tokens_per_expert",
    "layer.router(x)": "expert_ids weights",
    "ConfigError": "diagnostics",
    "ConfigWarning": "diagnostic",
}
# Users get these from `build_moe_layer`, and never construct them.
NOT_CONSTRUCTED = ("MoELayer", "Plan", "Statistics")


def own_members(cls):
    """The public methods and properties that moeconf, not torch or Python, gives a class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("moeconf")]
    fields = getattr(cls, "__dataclass_fields__", ())
    names = {name for base in ours for name in vars(base) if name not in fields}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def describe():
    names, signatures = [], {}
    for package in interface.PACKAGES:
        for name in importlib.import_module(package).__all__:
            path = f"{package}:{name}"
            names.append(path)
            if name not in (*interface.CONFIG_CLASSES, *NOT_CONSTRUCTED):
                signatures[path] = interface.arguments(interface.find(path))
            if inspect.isclass(cls := interface.find(path)):
                for member in own_members(cls):
                    names.append(f"{path}.{member}")
                    if callable(method := getattr(cls, member)):
                        signatures[f"{path}.{member}"] = interface.arguments(method)
    objects = layers.documented_objects()
    attributes = {name: listed.split() for name, listed in DOCUMENTED_ATTRIBUTES.items()}
    assert all(hasattr(objects[name], each) for name in attributes for each in attributes[name])
    return {
        "names": ["moeconf:__version__", "moeconf.cli:main", *names],
        "attributes": attributes,
        "signatures": signatures,
        "fields": {
            name: interface.field_defaults(getattr(moeconf, name))
            for name in interface.CONFIG_CLASSES
        },
        "flags": {command: interface.flags(command) for command in ("", *interface.COMMANDS)},
        "json_keys": {command: interface.json_keys(command) for command in interface.JSON_COMMANDS},
        "rules": interface.rule_names(),
        "schema_codes": interface.schema_codes(),
    }


@torch.no_grad()
def layer_with_output(values):
    torch.manual_seed(0)
    layer = layers.build(layers.BASE | values)
    # Biases start as zeros and the hash table in order, which would hide their not being loaded.
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.3)
        else:
            tensor.copy_(tensor.flip(0))
    if values.get("fp8"):
        layer.cache_quantized_weights()
    x = torch.randn(6, 2, layer.config.hidden_size, dtype=layer.experts.w1.dtype)
    input_ids = torch.randint(10, (2, 6))
    return {"layer": layer, "x": x, "input_ids": input_ids, "y": layer(x, input_ids=input_ids)}


def write_state_dicts(path):
    stored = {name: layer_with_output(values) for name, values in layers.VARIANTS.items()}
    for saved in stored.values():
        layer = saved.pop("layer")
        saved["config"] = layer.config.to_dict()
        saved["state_dict"] = layer.state_dict()
        saved["megatron_state_dict"] = layer.megatron_state_dict()
    torch.save(stored, path)


def write_layers(path):
    variants = layers.VARIANTS | layers.PICKLED_ONLY
    if hasattr(interface.find("moeconf_kernels:MoELayer"), "cache_quantized_weights"):
        variants["cached_fp8"] = layers.CACHED_FP8
    torch.save({name: layer_with_output(values) for name, values in variants.items()}, path)


def write_objects(path):
    path.write_bytes(pickle.dumps(objects.configs() | objects.others()))


def write_config_files(folder):
    """A config that the release ships, and what its `resolve` makes of that."""
    folder.mkdir()
    source = shutil.copy("configs/deepseek-v3.yaml", folder / "written.yaml")
    for form in "yaml", "json":
        (folder / f"resolved.{form}").write_text(
            interface.run("resolve", str(source), "--format", form)[1]
        )


def as_text(value, depth=0):
    """JSON with one line for each name, signature, field and rule."""
    if isinstance(value, dict):
        items = (f"{json.dumps(key)}: {as_text(item, depth + 1)}" for key, item in value.items())
        return "{\n" + ",\n".join(items) + "\n}"
    return json.dumps(value, indent=0 if depth == 1 else None)


def write_interface(path):
    path.write_text(as_text(describe()) + "\n")


if __name__ == "__main__":
    folder = HERE / sys.argv[1]
    folder.mkdir(exist_ok=True)
    for path, write in {
        folder / "state_dicts.pt": write_state_dicts,
        folder / "layers.pt": write_layers,
        folder / "objects.pickle": write_objects,
        folder / "configs": write_config_files,
        HERE / "interface.json": write_interface,
    }.items():
        if not path.exists():
            write(path)
