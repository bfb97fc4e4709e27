"""The view of a config that derivations, rules and estimates work on."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from moeconf.config.catalog import OWNERS, completed
from moeconf.config.versions import Minor
from moeconf.devices import Device
from moeconf.environment import Environment, parse_version

Scope = Literal["parallel", "transformer", "mla", "moe"]
"""The configs that a step or rule applies to: all, every `TransformerConfig`, those that resolve
as `MLATransformerConfig`, or `MoEConfig` alone."""

if TYPE_CHECKING:
    from moeconf.config.fields import MLAFields, ModelParallelFields, TransformerFields
    from moeconf.config.fields.cuda_graphs import GraphModule
    from moeconf.config.fields.memory import RecomputeModule

    class _Fields(MLAFields, TransformerFields, ModelParallelFields):
        """Lets mypy catch a misspelt field or choice in a rule."""

else:
    _Fields = object

FACTS = ("gpus", "device")
"""What a finding may name beside fields."""
_OF_THE_JOB = ("views", "defaulted", "may_be_patched", "_differs")
_CONTEXT = ("given", "mla", "env", "release", *_OF_THE_JOB, *FACTS)
_ANY_TARGET = Environment()


NeedKind = Literal["value", "version", "variable"]
_KEY_PREFIXES: dict[NeedKind, str] = {"version": "version of ", "variable": "variable "}


class Need(NamedTuple):
    """What a rule could not do without: a value, a package's version or an environment variable."""

    name: str
    kind: NeedKind = "value"

    @property
    def is_about_target(self) -> bool:
        return self.kind != "value" or self.name in FACTS

    @property
    def key(self) -> str:
        """Its key in `Report.unchecked`. The keys are public, so their form is fixed."""
        return _KEY_PREFIXES.get(self.kind, "") + self.name

    @classmethod
    def of_key(cls, key: str) -> "Need":
        for kind, prefix in _KEY_PREFIXES.items():
            if key.startswith(prefix):
                return cls(key.removeprefix(prefix), kind)
        return cls(key)


class Unknown(Exception):
    """A value is not to be had, so whatever reads it is skipped."""

    kind: ClassVar[NeedKind] = "value"

    @property
    def name(self) -> str:
        return str(self.args[0])

    @property
    def need(self) -> Need:
        return Need(self.name, self.kind)


class UnknownVersion(Unknown):
    """The target does not say which version it has of the named package."""

    kind = "version"


class UnknownVariable(Unknown):
    """The target does not say what the named environment variable holds."""

    kind = "variable"


def exactly(total: int, parts: int, name: str = "quotient") -> int:
    """A quotient that must come out even. Where it does not, a rule says so."""
    if parts < 1 or total < 1 or total % parts:
        raise Unknown(name)
    return total // parts


class Subject(_Fields):
    """Field values and facts about the target, as attributes.

    Reading a field that failed its check or was left open, or a fact that was not given, raises
    `Unknown`. That is how one mistake gives one finding. A misspelt name is an AttributeError.
    """

    # Optional in a config, but derivation always fills them in.
    expert_tensor_parallel_size: int
    ffn_hidden_size: int
    kv_channels: int
    num_query_groups: int
    embedding_init_method_std: float
    recompute_modules: "list[RecomputeModule]"
    cuda_graph_modules: "list[GraphModule]"

    given: "Subject"
    """The values after the type check and before derivation."""
    mla: bool
    """Whether the config resolves as `MLATransformerConfig`."""
    env: Environment
    release: Minor
    """For messages only: a rule that depends on the release is declared with a range."""
    gpus: int
    device: Device
    views: Mapping[str, Any]
    """What the job has beside its fields, such as its flags, by the scope of the rules on it."""
    defaulted: Collection[str]
    """Fields whose value is a file format's default, and not the user's choice."""
    may_be_patched: bool
    """Whether the job is a command line or a trainer's file, which can ignore more rules."""
    _differs: Callable[[str, Any], bool]

    def __init__(self, values: Mapping[str, Any], env: Environment = _ANY_TARGET) -> None:
        """Exactly these values. For a whole config, use `resolved` or `to_derive`."""
        mla = bool(values.get("multi_latent_attention")) and "kv_lora_rank" in values
        self.__dict__ = {**values, "env": env, "mla": mla}
        if env.gpus is not None:
            self.gpus = env.gpus
        if device := env.accelerator:
            self.device = device

    @staticmethod
    def resolved(values: Mapping[str, Any], env: Environment = _ANY_TARGET) -> "Subject":
        """A finished config, from its `to_dict()` or a report's `values`."""
        return Subject(completed(values), env)

    @staticmethod
    def to_derive(
        values: Mapping[str, Any],
        env: Environment = _ANY_TARGET,
        *,
        release: Minor,
        mla: bool,
        **context: Any,
    ) -> "Subject":
        """Type-checked values, for derivation to fill in. `given` keeps them as they are now.

        `context` sets the attributes that only rules read, such as `views` and `defaulted`.
        """
        subject = Subject(values, env)
        vars(subject).update(context, given=Subject(values), release=release, mla=mla)
        return subject

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name == "given":  # these are the given values already
                return self
            raise Unknown(name) if name in OWNERS or name in FACTS else AttributeError(name)

    def known_fields(self) -> dict[str, Any]:
        values = vars(self).copy()
        for name in _CONTEXT:
            values.pop(name, None)
        return values

    def without(self, names: Collection[str]) -> "Subject":
        """A copy in which `names` are unknown. Fixes yet to be proposed read the original."""
        copy = Subject({})
        copy.__dict__ = {name: value for name, value in vars(self).items() if name not in names}
        if "given" in vars(self):
            copy.given = self.given.without(names)
        return copy

    def assuming(self, defaults: Mapping[str, Any]) -> "Subject":
        """A copy in which `defaults` stand in for the fields that are unknown."""
        copy = Subject({})
        copy.__dict__ = {**defaults, **vars(self)}
        return copy

    def replacing(self, values: Mapping[str, Any]) -> "Subject":
        """A copy with other values. Nothing is derived again."""
        copy = Subject({})
        copy.__dict__ = {**vars(self), **values}
        return copy

    def changed(self, name: str) -> bool:
        """Whether a field was set to something other than its default and its derived value."""
        return self._differs(name, getattr(self.given, name))

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability of the target's GPU."""
        if self.device.capability is None:
            raise Unknown("device")
        return self.device.capability

    def has(self, package: str, version: str = "0") -> bool:
        """Whether the target has `package` (lower case, underscores) at `version` or later."""
        for name, release in self.env.releases().items():
            # People write deep_gemm and DeepGEMM alike.
            if name.replace("_", "") == package.replace("_", ""):
                return release is not None and release >= parse_version(version)
        raise UnknownVersion(package)

    def variable(self, name: str) -> str | None:
        """An environment variable of the target; None if it is not among those given."""
        if self.env.variables is None:
            raise UnknownVariable(name)
        try:  # not `get`: a reader's mapping raises Unknown for what its file does not list
            return self.env.variables[name]
        except KeyError:
            return None


class Recorder(Subject):
    """Stands in for a subject and notes the names that are read from it."""

    def __init__(self, subject: Subject, reads: dict[str, None]) -> None:
        vars(self).update(_subject=subject, _reads=reads)

    def assuming(self, defaults: Mapping[str, Any]) -> Subject:
        """What is read from the copy is not noted."""
        subject: Subject = self._subject
        return subject.assuming(defaults)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._subject, name)
        if name == "given":
            return Recorder(value, self._reads)
        self._reads[name] = None
        return value
