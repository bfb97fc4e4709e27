"""Findings about single keys and values."""

from collections.abc import Collection

from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.config.versions import MINORS, is_known, minor_of
from moeconf.diagnostics import Diagnostic
from moeconf.rules import all_rules
from moeconf.rules.declare import Problems, reported, schema_error, schema_warning

UNKNOWN_KEY = reported(
    "CFG001",
    "unknown_key",
    "A key that is no field would be dropped or refused, and the setting meant would not apply.",
    "Remove the key, or look its name up in the field reference.",
    bad={"hidden_dropuot": 0.0},
    good={"hidden_dropuot": ...},
)
WRONG_TYPE = reported(
    "CFG002",
    "wrong_type",
    "Megatron checks no types: it takes the text 'false' as true and 8.5 as a layer count.",
    "Give a value of the field's type.",
    bad={"num_layers": 8.5},
    good={"num_layers": 8},
)
UNKNOWN_CHOICE = reported(
    "CFG003",
    "unknown_choice",
    "An unknown choice fails when the model is built, or silently selects another branch.",
    "Pick one of the listed values.",
    bad={"moe_token_dispatcher_type": "a2a"},
    good={"moe_token_dispatcher_type": "alltoall"},
)
OUT_OF_RANGE = reported(
    "CFG004",
    "out_of_range",
    "Sizes, counts and probabilities have bounds that Megatron mostly leaves unchecked.",
    "Give a value within the bounds.",
    bad={"hidden_dropout": 1.5},
    good={"hidden_dropout": 0.15},
)
BAD_PATTERN = reported(
    "CFG005",
    "bad_pattern",
    "A per-layer pattern may be written with whole numbers, lists, +, * and parentheses only.",
    "Write a list, or an expression such as ([0]*3+[1]*58).",
    bad={"num_moe_experts": 8, "moe_layer_freq": "[0]*2+[1]*"},
    good={"moe_layer_freq": "[0]*2+[1]*6"},
)
MISSING_KEY = reported(
    "CFG006",
    "missing_key",
    "Some fields have no usable default, because they define the model.",
    "Add the key.",
    bad={"num_attention_heads": ...},
    good={"num_attention_heads": 16},
)
INTERPOLATION = reported(
    "CFG007",
    "unresolved_interpolation",
    "yaml.safe_load leaves ${...} as text, and a constructor has no file to resolve it against.",
    "Read the file with moeconf.load, which resolves interpolations.",
    bad={"ffn_hidden_size": "${hidden_size}"},
    good={"ffn_hidden_size": 1024},
)


@schema_error(
    "CFG008",
    hint="Set num_moe_experts, or use TransformerConfig for a dense model.",
    bad={},
    good={"num_moe_experts": 8},
    scope="moe",
    spoils=("num_moe_experts",),
)
def moe_config_needs_experts(c: Subject) -> Problems:
    """A MoEConfig describes a model with experts."""
    if c.num_moe_experts is None:
        yield "MoEConfig needs num_moe_experts"


@schema_warning(
    "CFG009",
    hint="Remove the code from ignored_rules; `moeconf rule` lists the codes.",
    bad={"ignored_rules": ["CFG002"]},
    good={"ignored_rules": []},
    scope="parallel",
)
def ignored_rule_has_no_effect(c: Subject) -> Problems:
    """A config can silence only warnings and launch errors: Megatron itself would refuse the rest.
    A command line or a trainer's file can silence all but errors of reading and of type."""
    codes = c.ignored_rules
    if unknown := [code for code in codes if code not in all_rules()]:
        yield f"ignored_rules lists {show(unknown)}, but no rule has such a code"
    rules = [all_rules()[code] for code in codes if code not in unknown]
    binding = [rule for rule in rules if not rule.ignorable]
    if binding and c.may_be_patched:
        binding = [rule for rule in binding if rule.about == "input" and rule.scope != "flags"]
    if binding:
        listed = show([rule.code for rule in binding])
        yield f"ignored_rules lists {listed}, but such errors cannot be silenced"


def unknown_ignored_codes(codes: Collection[str]) -> list[Diagnostic]:
    """The same warning, for the codes of `--ignore`."""
    unknown = sorted(code for code in codes if code not in all_rules())
    if not unknown or ignored_rule_has_no_effect.code in codes:
        return []
    message = f"--ignore lists {show(unknown)}, but no rule has such a code"
    hint = "Remove the code from --ignore; `moeconf rule` lists the codes."
    return [ignored_rule_has_no_effect.diagnostic(message, hint=hint)]


REFUSED_BY_SUBCLASS = reported(
    "CFG010",
    "refused_by_subclass",
    "A subclass may require fields and run checks of its own. `validate` reports what they raise "
    "instead of raising it.",
    "Give the subclass what it asks for.",
)
FIELD_OF_ANOTHER_RELEASE = reported(
    "CFG011",
    "field_of_another_release",
    "Megatron's constructor refuses a field that its release does not have, whatever the value.",
    "Remove the keys, or name the release that the job runs on with --megatron.",
    bad={"megatron_version": "0.16", "mtp_detach_heads": False},
    good={"mtp_detach_heads": ...},
    topic="feature",
)
CHOICE_OF_ANOTHER_RELEASE = reported(
    "CFG012",
    "choice_of_another_release",
    "A choice that the release does not know fails, or silently selects another branch.",
    "Choose another value, or name the release that the job runs on with --megatron.",
    bad={"cross_entropy_fusion_impl": "liger"},
    good={"cross_entropy_fusion_impl": "te"},
    topic="feature",
)


@schema_warning(
    "CFG013",
    hint="Findings may be wrong or missing where the two releases differ.",
    bad={"megatron_version": "0.13"},
    good={"megatron_version": "0.16"},
    scope="parallel",
)
def release_is_not_known(c: Subject) -> Problems:
    """A version outside the releases that moeconf knows is judged as the nearest of them."""
    if (version := c.megatron_version) is not None and not is_known(version):
        known = f"moeconf knows Megatron {MINORS[0]} to {MINORS[-1]}"
        yield f"{known}, so {version} is judged as {minor_of(version)}"


NONE_AS_TEXT = reported(
    "CFG014",
    "none_as_text",
    "YAML reads None as text, so the field is set and not empty.",
    "Write null, which is YAML's word for None.",
    severity="warning",
    bad={"fp8_quantizer_factory": "None"},
    good={"fp8_quantizer_factory": None},
)
