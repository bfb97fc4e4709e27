"""The catalogue's data against published counts and transformers, and the matching of names."""

import copy

import pytest

from moeconf import validate
from moeconf.config.subject import Subject
from moeconf.model.parameters import Model
from moeconf.readers.catalogue import entries, look_up
from moeconf.readers.huggingface.families import FAMILIES
from moeconf.readers.values import FIELDS
from tests.readers.families import transformers_config

ENTRIES = entries()
MODELS = {entry.name: entry for entry in ENTRIES if not entry.suffix}
MOST_USED = """
    Qwen3-30B-A3B Qwen3-4B Llama-3.1-8B Qwen3-8B Qwen3.5-35B-A3B Qwen3-0.6B Nemotron-3-Nano-30B-A3B
    Qwen3-235B-A22B Qwen2.5-Math-7B Qwen2.5-0.5B Qwen3.5-2B Qwen3-1.7B Qwen2.5-7B Qwen2.5-VL-3B
    Qwen2.5-1.5B Nemotron-3-Super-120B-A12B Llama-3.2-1B GLM-4.5-Air Moonlight-16B-A3B Qwen3-32B
    Qwen3-VL-8B deepseek-llm-7b Qwen2.5-VL-7B Qwen2.5-14B Qwen3-VL-30B-A3B Qwen3-Omni-30B-A3B
    Nemotron-3-Nano-Omni-30B-A3B Qwen2.5-3B gpt-oss-20b MiMo-7B Qwen3.5-4B Qwen3.5-397B-A17B
    Qwen2.5-Omni-7B Qwen3-Next-80B-A3B Kimi-K2 GLM-4.7-Flash DeepSeek-V3 Qwen2.5-32B
    Qwen3-VL-235B-A22B Qwen3.5-122B-A10B
""".split()  # noqa: SIM905
LEFT_OUT = {
    # The checkpoint has MTP layers that the family's fields leave out, or give another size.
    "qwen3_next": 0.021,
    "glm_moe_dsa": 0.014,
    "exaone_moe": 0.003,
    "step3p5": 0.018,
    "mimo_v2_flash": 0.002,
    # Its experts come with scales.
    "deepseek_v4": 0.027,
    # Its vision encoder and its indexers.
    "minimax_m3_vl": 0.003,
}
"""The share of a family's published count that is no part of what Megatron's fields describe."""
SCALES_AND_BIASES = 1e-4
"""The share that FP8's scales and the routers' balancing biases add at most."""
UNLIKE_TRANSFORMERS = {
    *("mimo", "kimi_k2", "kimi_vl", "internvl_chat", "NemotronH_Nano_Omni_Reasoning_V3"),
    *("glm4", "olmoe", "minimax_m2", "minimax_m3_vl", "mimo_v2_flash", "ernie4_5_moe"),
    *("step3p5", "step3p7"),
}
"""transformers has no class for the first row. test_families.py accounts for most of the rest."""


def test_the_most_used_models_and_every_family_are_there():
    assert len(set(MOST_USED)) == 40
    assert set(MOST_USED) <= MODELS.keys()
    assert FAMILIES.keys() <= {entry.family for entry in ENTRIES}


def test_every_name_finds_its_own_entry_which_is_valid():
    for entry in ENTRIES:
        assert look_up(entry.name) == look_up(f"{entry.owner}/{entry.name}") == entry
        assert entry.open <= FIELDS.keys()
        assert entry.sources
    for config in {repr(entry.config): entry.config for entry in ENTRIES}.values():
        assert validate(config, overrides={"megatron_version": "0.21"}).errors == []


@pytest.mark.parametrize("name", MODELS)
def test_the_parameters_are_as_published(name):
    entry = MODELS[name]
    values = validate(entry.config).values
    model = Model(Subject.resolved(values))
    ours = model.backbone().total() + (entry.encoder_parameters or 0)
    if isinstance(entry.parameters, str):
        published = float(entry.parameters[:-1]) * {"B": 1e9, "T": 1e12}[entry.parameters[-1]]
        assert ours == pytest.approx(published, rel=0.05)
    elif entry.family in LEFT_OUT:
        assert 0 < 1 - ours / entry.parameters < LEFT_OUT[entry.family]
    else:
        # A checkpoint may repeat the embedding table: as a tied output layer, or for MTP.
        table = values["vocab_size"] * values["hidden_size"]
        if values["mtp_num_layers"]:
            totals = [ours + model.mtp().total() + copies * table for copies in (0, 2)]
        elif values["share_embeddings_and_output_weights"]:
            totals = [ours, ours + table]
        else:
            totals = [ours]
        assert any(0 <= 1 - total / entry.parameters < SCALES_AND_BIASES for total in totals)


def one_of_each_family_and_those_without_an_exact_count():
    comparable = [entry for entry in MODELS.values() if entry.family not in UNLIKE_TRANSFORMERS]
    first = {entry.family: entry.name for entry in reversed(comparable)}
    return sorted({*first.values(), *(e.name for e in comparable if isinstance(e.parameters, str))})


@pytest.mark.parametrize("name", one_of_each_family_and_those_without_an_exact_count())
def test_the_parameters_are_those_of_transformers(name):
    config = MODELS[name].config
    theirs = transformers_config(config)
    from scripts.sweep_transformers import language_model, parameter_counts

    ours, built = parameter_counts(validate(config).values, language_model(theirs))
    assert ours == built


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, entry in MODELS.items()
        if entry.encoder_parameters and entry.family not in UNLIKE_TRANSFORMERS
    ],
)
def test_the_encoders_are_those_of_transformers(name):
    """Their count is what the decoder leaves of the published one, so this checks both."""
    config = transformers_config(MODELS[name].config)
    import torch
    import transformers

    config = getattr(config, "thinker_config", config)
    config.text_config.num_hidden_layers = 0  # for speed
    with torch.device("meta"):
        if hasattr(config, "audio_config"):
            model = transformers.AutoModelForImageTextToText.from_config(config)
        else:
            model = transformers.AutoModel.from_config(config)
    weights = dict(model.named_parameters())
    theirs = sum(w.numel() for key, w in weights.items() if key.startswith(("visual", "audio")))
    assert theirs == MODELS[name].encoder_parameters


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("Qwen/Qwen3-30B-A3B", "Qwen3-30B-A3B"),
        ("/models/Qwen3-30B-A3B/", "Qwen3-30B-A3B"),
        ("/models//Qwen3-30B-A3B/.", "Qwen3-30B-A3B"),
        ("D:\\models\\Qwen3-30B-A3B", "Qwen3-30B-A3B"),
        ("$HOME/x/qwen3-30b-a3b", "Qwen3-30B-A3B"),
        ("qwen3_30b_a3b", "Qwen3-30B-A3B"),
        ("/hf/hub/models--Qwen--Qwen3-30B-A3B/snapshots/ad44e777bcd1/", "Qwen3-30B-A3B"),
        ("models--unsloth--Llama-3.2-1B-Instruct", "Llama-3.2-1B-Instruct"),
        ("/data/Qwen--Qwen3-8B", "Qwen3-8B"),
        ("/data/Qwen_Qwen3-8B", "Qwen3-8B"),
        ("~/.cache/modelscope/hub/models/Qwen/Qwen2___5-7B-Instruct", "Qwen2.5-7B-Instruct"),
        ("LLM-Research/Meta-Llama-3.1-8B-Instruct", "Llama-3.1-8B-Instruct"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Nemotron-3-Nano-30B-A3B-BF16"),
        ("deepseek-ai/DeepSeek-V3-0324", "DeepSeek-V3-0324"),
        ("deepseek-ai/DeepSeek-V3.2", "DeepSeek-V3.2"),
        ("zai-org/GLM-4.5-Air", "GLM-4.5-Air"),
    ],
)
def test_names_as_people_have_them(given, name):
    assert look_up(given).name == name


@pytest.mark.parametrize(
    "given",
    [
        "Qwen3-30B-A3B-5layer",
        "Qwen3-30B-A3B-Instruct-2507-5layer",
        "DeepSeek-V3-5layer",
        "Qwen3-8B-Instruct",
        "Qwen3-30B-A3B_torch_dist",
        "tiny-Qwen3-8B",
        "Qwen3-30B",
        "/models/Qwen3-8B/pruned",
        "/models/Qwen3-8B/..",
        "/models/Qwen3-8B/config.json",
        "models--Qwen--Qwen3-8B/snapshots/ad44e777/draft",
        "/models/Qwen3-8B$SUFFIX",
        "/models/${PREFIX}Qwen3-8B",
        "/",
        "",
    ],
)
def test_any_other_name_is_no_match(given):
    assert look_up(given) is None


@pytest.mark.parametrize(
    ("name", "base", "positions"),
    [
        ("Qwen3-4B", 1e6, 40960),
        ("Qwen3-4B-Base", 1e6, 32768),
        ("Qwen3-4B-Instruct-2507", 5e6, 262144),
        ("Qwen3-30B-A3B-Thinking-2507-FP8", 1e7, 262144),
        ("Qwen2.5-7B", 1e6, 131072),
        ("Qwen2.5-Math-7B", 1e4, 4096),
    ],
)
def test_variants_have_their_own_values(name, base, positions):
    values = validate(look_up(name).config).values
    assert (values["rotary_base"], values["max_position_embeddings"]) == (base, positions)


def test_variants_have_their_own_quantization():
    names = ("Qwen3-8B", "Qwen3-8B-FP8", "gpt-oss-20b", "gpt-oss-20b-bf16")
    found = [look_up(name).config.get("quantization_config") for name in names]
    assert found == [None, {"quant_method": "fp8"}, {"quant_method": "mxfp4"}, None]


def test_a_caller_may_change_its_entry():
    before = copy.deepcopy(look_up("Llama-3.1-70B"))
    look_up("Llama-3.1-8B").config["rope_scaling"]["factor"] = 1
    assert look_up("Llama-3.1-70B") == before
