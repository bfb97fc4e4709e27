"""The usual interpolations are resolved without OmegaConf, and as OmegaConf resolves them."""

import pytest
from omegaconf import OmegaConf

from moeconf.syntax import interpolation

DEFAULTS = ["", ",null", ", null", ",True", ",false", ",0", ",16384", ",[]", ",{}", ",${a.b}"]
DEFAULTS.append(",${oc.select:a.c,False}")
SELECTIONS = [f"${{oc.select:a.{key}{default}}}" for key in "bc" for default in DEFAULTS]


@pytest.mark.parametrize("text", [*SELECTIONS, "runs/${a.b}-${a.on}.${a.none}", "${a.b}${a.b}"])
def test_it_gives_what_omegaconf_gives(text, monkeypatch):
    root = {"a": {"b": 7, "on": True, "none": None}, "x": text}
    expected = OmegaConf.to_container(OmegaConf.create(root), resolve=True)["x"]
    monkeypatch.delattr(interpolation, "_parse")
    resolver = interpolation.Resolver(root, lambda name: None, lambda *path: None)
    assert repr(resolver.resolve(root["x"], ("x",))) == repr(expected)
