"""What the names in a Hugging Face checkpoint say about its layers, and patterns to choose them."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator

# A checkpoint does not record its modules' classes, so linear layers are known by their names.
TABLE_OR_ROUTER = re.compile(r"embed|_emb$|relative_attention_bias|(^|[._])router(\.|$)|[._]gate$")
# vLLM joins an attention's q, k and v into one layer, and decodes that with one global scale. Their
# names differ in this word alone, as in `q_proj`, `to_q`, `add_q_proj`, `wq` and `query`.
_QKV_WORD = re.compile(r"(?<![^_])(w?[qkv]|query|key|value)(?![^_])")
# It joins each of these groups in the same way.
_JOINED = (
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv", "wkv_a_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_GROUP_OF = {member: group[0] for group in _JOINED for member in group}
# The name of a tensor that stacks a layer's experts.
STACKED = re.compile(r"(?P<layer>(.*\.)?experts)\.(?P<part>[A-Za-z_]\w*?)(?P<leaf>_bias|\.\w+)?")
# transformers loses an FP4 layer if a module's name ends in "weight", as one of Qwen4's does.
NAMED_LIKE_A_WEIGHT = re.compile(r"weight\.")
IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
# An entry of `ignore` that matches the names that `IN_A_BLOCK` does not, apart from the empty name,
# which engines give to some layers.
OUTSIDE_THE_BLOCKS = r"re:(?!(.*\.)?\d+\.)\w"


def joined(weights: Iterable[str]) -> dict[str, list[str]]:
    """For each weight's name, those of the weights that it is joined with, itself included."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in weights:
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        group = _GROUP_OF.get(layer) or _QKV_WORD.sub("qkv", layer)
        groups.setdefault((parent, group), []).append(name)
    return {name: group for group in groups.values() for name in group}


def selectors(layers: Collection[str], others: Collection[str]) -> list[str]:
    """The entries of `targets` or `ignore` that choose `layers` and none of `others`.

    An engine matches the entries against its own names, and transformers changes the prefixes of
    many models' names as it loads them. So the names are followed by a pattern for their endings.
    """
    names = sorted(_with_first_experts(layers, others))
    lines = "".join(f".{layer}\n" for layer in _with_first_experts(others, layers))
    is_free = functools.cache(lambda ending: not re.search(rf"\.{ending}\n", lines))
    endings = {next(filter(is_free, _endings(name)), "") for name in names} - {""}
    return [*names, rf"re:(.*\.)?({'|'.join(sorted(endings))})$"] if endings else names


def _with_first_experts(layers: Collection[str], others: Collection[str]) -> set[str]:
    """Adds the three names by which vLLM looks up a module's experts, however they are stored."""
    modules = set(map(experts_module, layers)) - set(map(experts_module, others)) - {""}
    return {*layers, *(f"{at}.0.{part}_proj" for at in modules for part in ("gate", "up", "down"))}


def experts_module(name: str) -> str:
    """The module of routed experts that `name` is in, or an empty string."""
    found = re.match(r"(.*\.)?experts(?=\.)", name)
    return found[0] if found else ""


def _endings(layer: str) -> Iterator[str]:
    """Patterns for the end of a name, from its block's number on. The most general come first."""
    words = layer.split(".")
    block = next((i for i, word in enumerate(words[:-1]) if word.isdigit()), -1)
    exact = [re.escape(word) for word in words]
    for parts in [r"\d+" if word.isdigit() else word for word in exact], exact:
        for start in range(block, -1, -1):
            yield r"\.".join(parts[start:])


def expert_rows(part: str, rows: int, model_type: object) -> dict[str, slice]:
    """The linear layers that one expert's `part` holds, and which of its `rows` each one has."""
    if part != "gate_up_proj":
        return {part: slice(None)}
    if model_type == "gpt_oss":
        return {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    return {"gate_proj": slice(rows // 2), "up_proj": slice(rows // 2, None)}


def inputs_come_first(
    name: str, shapes: dict[str, tuple[int, ...]], model_types: Collection[object], hidden: object
) -> bool:
    """Whether the dense experts `name` are `[E, K, N]` and not `[E, N, K]`. Models differ."""
    layer, _, part = name.rpartition("experts.")
    _, first, second = shapes[name]
    if first != second and hidden in (first, second):
        return (first == hidden) != part.startswith("down_proj")
    suffix = ".weight" if name.endswith(".weight") else ""
    match [shapes.get(f"{layer}experts.{p}{suffix}") for p in ("gate_up_proj", "down_proj")]:
        case [(_, a, b), (_, c, d)] if (a, b) in ((d, 2 * c), (2 * d, c)):
            return b != c
    return any(kind in ("gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe") for kind in model_types)
