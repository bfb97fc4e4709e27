"""What keeps an RL job's roll-out engine from starting, as in vLLM 0.36 and SGLang 0.5.15."""

from collections.abc import Iterator

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit, Severity
from moeconf.model.layers import dense_layers, has_experts, linear_attention_layers
from moeconf.model.rollout import SCOPE, Rollout
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning

_BLOCK = 128
_LARGEST_SIZE = 256


def engine_problem(
    engine: Rollout,
    message: str,
    *attributes: str,
    fixes: Iterator[Edit] | None = None,
    severity: Severity | None = None,
) -> Problem:
    """A problem at the first of these attributes that the file states, named by their keys."""
    keys = tuple(dict.fromkeys(engine.keys[name] for name in attributes if name in engine.keys))
    location = next(filter(None, map(engine.locations.get, attributes)), None)
    named = f"{message} ({', '.join(keys)})" if keys else message
    return Problem(named, keys or (SCOPE,), None, fixes or (), location, severity)


def _other_sizes(engine: Rollout, *attributes: str) -> Iterator[Edit]:
    """The powers of two, the nearest first. Of two that are as near, the larger needs less."""
    for name in attributes:
        if key := engine.keys.get(name):
            now = getattr(engine, name)
            sizes = (2**n for n in range(_LARGEST_SIZE.bit_length()) if 2**n != now)
            nearest = sorted(sizes, key=lambda size: (max(size / now, now / size), -size))
            yield from ({key: size} for size in nearest)


def _engine(c: Subject) -> Rollout:
    engine: Rollout = c.views[SCOPE]
    return engine


@launch_error(
    "ROL501",
    hint="Give the engine a size that divides its GPUs.",
    bad="an engine with TP 16 in a job of 8 GPUs",
    scope=SCOPE,
    topic="sizes",
    covers=("ROL502", "ROL503", "ROL504"),
)
def engine_does_not_tile_the_gpus(c: Subject) -> Problems:
    """The trainer starts whole replicas of the engine. Where it lets GPUs stay idle, a remainder
    is only a warning."""
    engine = _engine(c)
    if engine.gpus is None and not engine.colocated:
        return
    gpus, replica = engine.gpus or c.gpus, engine.replica_gpus
    if gpus % replica == 0:
        return
    message = f"a replica of {engine.name} takes {replica} GPUs, "
    starts = engine.leaves_gpus_idle and replica < gpus
    if starts:
        message += f"so {gpus % replica} of the {gpus} for the roll-out stay idle"
    else:
        message += f"which does not divide the {gpus} for the roll-out"
    sizes = [name for name in ("tp", "dp", "pp") if getattr(engine, name) > 1]
    fixes, severity = _other_sizes(engine, *sizes), _warning_if(starts)
    yield engine_problem(engine, message, *sizes, "gpus", fixes=fixes, severity=severity)


@launch_error(
    "ROL502",
    hint="Give the engine a TP that divides the heads.",
    bad="an engine with TP 8 for a model with 20 heads",
    scope=SCOPE,
    topic="sizes",
    covers=("ROL503", "ROL504"),
)
def engine_does_not_divide_the_heads(c: Subject) -> Problems:
    """The engine's TP must divide the query heads, and the value heads of linear attention. It
    must divide the KV heads or be a multiple of them. With SGLang's DP attention, that holds for
    its TP divided by its DP."""
    engine = _engine(c)
    tp = engine.attention_tp
    if engine.stage_gpus % engine.dp:
        message = f"{engine.name}'s DP {engine.dp} does not divide its TP {engine.tp}"
        yield engine_problem(engine, message, "dp", "tp", fixes=_other_sizes(engine, "dp"))
    elif heads := _heads_that_do_not_split(c, tp):
        message = f"{engine.name} cannot share out {heads} among {tp} ranks"
        yield engine_problem(engine, message, "tp", fixes=_other_sizes(engine, "tp"))


def _heads_that_do_not_split(c: Subject, tp: int) -> str | None:
    if tp == 1:
        return None
    if c.num_attention_heads % tp:
        return f"{c.num_attention_heads} attention heads"
    if not c.multi_latent_attention and c.num_query_groups % tp and tp % c.num_query_groups:
        return f"{c.num_query_groups} KV heads"
    if linear_attention_layers(c) and (c.linear_num_value_heads or tp) % tp:
        return f"{c.linear_num_value_heads} heads of linear attention"
    return None


@launch_error(
    "ROL503",
    hint="Change the engine's EP or TP.",
    bad="SGLang with TP 4 and EP 8",
    scope=SCOPE,
    topic="sizes",
    covers=("ROL504",),
)
def engine_does_not_divide_the_experts(c: Subject) -> Problems:
    """SGLang's EP must divide its TP and the experts. vLLM deals experts out unevenly if it has to,
    but has no EP for a dense model. In both, the ranks that share an expert must divide its
    width."""
    engine = _engine(c)
    if fault := _fault_of_experts(c, engine):
        yield engine_problem(engine, fault, "ep", "tp", fixes=_other_sizes(engine, "ep", "tp"))


def _fault_of_experts(c: Subject, engine: Rollout) -> str | None:
    name, ep = engine.name, engine.ep
    if not has_experts(c):
        return f"{name} has EP, but the model no experts" if name == "vLLM" and ep > 1 else None
    if engine.kind == "sglang" and engine.tp % ep:
        return f"{name}'s EP {ep} does not divide its TP {engine.tp}"
    if engine.kind == "sglang" and (c.num_moe_experts or 0) % ep:
        return f"{name}'s EP {ep} does not divide the {c.num_moe_experts} experts"
    if (c.moe_ffn_hidden_size or 0) % engine.expert_tp:
        return f"{name} cannot cut experts of width {c.moe_ffn_hidden_size} in {engine.expert_tp}"
    return None


@launch_error(
    "ROL504",
    hint="Give the engine EP, or a smaller TP.",
    bad="SGLang in FP8 with TP 8, for experts of width 768",
    scope=SCOPE,
    topic="sizes",
)
def engine_cuts_fp8_blocks(c: Subject) -> Problems:
    """FP8 weights have a scale for each block of 128 by 128, so a rank's piece of an MLP must be
    whole blocks. SGLang refuses experts that are not. The other cases are warnings: new releases
    of vLLM take finer blocks for experts, AMD's kernels pad, and a checkpoint may leave its dense
    layers unquantized."""
    engine = _engine(c)
    if engine.precision != "fp8":
        return
    for what, width, pieces in _cut_widths(c, engine):
        if pieces > 1 and width % pieces == 0 and width // pieces % _BLOCK:
            message = (
                f"{engine.name} cuts {what} of width {width} in {pieces}, and {width // pieces} "
                f"is no multiple of FP8's blocks of {_BLOCK}"
            )
            device = c.env.accelerator
            may_pad = device is not None and device.name != "cuda" and not device.capability
            is_certain = engine.kind == "sglang" and not may_pad
            fixes, severity = _other_sizes(engine, "ep", "tp"), _warning_if(not is_certain)
            yield engine_problem(engine, message, "tp", "precision", fixes=fixes, severity=severity)
            return


def _cut_widths(c: Subject, engine: Rollout) -> Iterator[tuple[str, int, int]]:
    if has_experts(c):
        yield "experts", c.moe_ffn_hidden_size or 0, engine.expert_tp
    if engine.kind == "vllm":  # SGLang has settings that keep these whole
        if dense_layers(c):
            yield "dense layers", c.ffn_hidden_size, engine.tp
        if engine.ep == 1:
            yield "shared experts", c.moe_shared_expert_intermediate_size or 0, engine.tp


@launch_warning(
    "ROL505",
    hint="Raise the engine's model length, or shorten the prompts or the responses.",
    bad="an engine with a model length of 4096, for prompts of 2048 and responses of 8192",
    scope=SCOPE,
)
def engine_is_shorter_than_the_samples(c: Subject) -> Problems:
    """The engine takes no sequence beyond its model length, so long responses are cut short and
    long prompts refused. This is an error for a trainer that checks it at the start."""
    engine = _engine(c)
    longest = engine.longest_sample
    if not longest or not (length := engine.model_length or _own_length(c)) or length >= longest:
        return
    message = f"{engine.name} takes {length:,} tokens, but prompt and response have {longest:,}"
    key = engine.keys.get("model_length")
    fixes = iter([{key: longest}] if key and engine.model_length else [])
    severity: Severity = "warning"
    if engine.refuses_longer_samples and engine.model_length:
        severity = "error"
    attributes = ("model_length", "longest_sample")
    yield engine_problem(engine, message, *attributes, fixes=fixes, severity=severity)


@launch_warning(
    "ROL506",
    hint="Lower the engine's model length, or extend the model's context in its config.json.",
    bad="an engine with a model length of 65536, for a model of 40960",
    scope=SCOPE,
)
def engine_is_longer_than_the_model(c: Subject) -> Problems:
    """Both engines refuse a model length beyond the model's own, unless a variable allows it. The
    job may yet hand them another config, so this is a warning."""
    engine = _engine(c)
    allowing = ("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
    if not engine.model_length or any(name in (c.env.variables or {}) for name in allowing):
        return
    if (own := _own_length(c)) and engine.model_length > own:
        message = f"{engine.name} is to take {engine.model_length:,} tokens, but the model {own:,}"
        yield engine_problem(engine, message, "model_length")


def _own_length(c: Subject) -> int | None:
    """None where scaled positions make the model's context longer than its config says."""
    is_scaled = c.use_rope_scaling or c.position_embedding_type == "yarn"
    if is_scaled or (c.mla and c.rope_type == "yarn"):
        return None
    return c.max_position_embeddings


def _warning_if(is_doubtful: bool) -> Severity | None:
    return "warning" if is_doubtful else None
