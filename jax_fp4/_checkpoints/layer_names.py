"""How vLLM and transformers expect a model's layers to be named and scaled."""

import functools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator

from jax_fp4._checkpoints.stored import CheckpointWarning

# vLLM joins each of these into one layer, and decodes that with one global scale.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv", "wkv_a_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_GROUP_OF = {member: group[0] for group in _JOINED for member in group}
# A layer's experts in one tensor, which compressed-tensors stores as a linear layer for each.
STACKED = re.compile(r"(?P<layer>(.*\.)?experts)\.(?P<part>[A-Za-z_]\w*?)(?P<leaf>_bias|\.\w+)?")
IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
# An entry of `ignore` for every other name. An engine's layer that has no name is not matched.
OUTSIDE_THE_BLOCKS = r"re:(?!(.*\.)?\d+\.)\w"


def joined(weights: Iterable[str]) -> dict[str, list[str]]:
    """For each weight's name, those of the weights that it is joined with, itself included."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in weights:
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        groups.setdefault((parent, _GROUP_OF.get(layer, layer)), []).append(name)
    return {name: group for group in groups.values() for name in group}


def warn_of_mixed_groups(kinds: dict[str, str | None]) -> None:
    """`kinds` has the format of each matrix, or None for a dense one."""
    groups = {group[0]: group for group in joined(kinds).values()}
    for name in kinds:
        if (module := _experts_of(name)) and name.endswith(".weight"):
            groups.setdefault(module, []).append(name)
    for group in groups.values():
        examples = {kinds[name]: name for name in reversed(group)}
        if len(examples) > 1:
            names = ", ".join(sorted(examples.values()))
            warnings.warn(
                f"vLLM joins {names} into one layer, and refuses them unless all are dense or all "
                "have one format.",
                CheckpointWarning,
                stacklevel=3,
            )
            return


def selectors(layers: Collection[str], others: Collection[str]) -> list[str]:
    """The entries of `targets` or `ignore` that choose `layers` and none of `others`.

    They are matched against the engine's names, and transformers changes the prefixes of many
    models' as it loads them. So a pattern for the ends of the names follows the names themselves.
    """
    names = sorted(_with_first_experts(layers, others))
    lines = "".join(f".{layer}\n" for layer in _with_first_experts(others, layers))
    is_free = functools.cache(lambda ending: not re.search(rf"\.{ending}\n", lines))
    endings = {next(filter(is_free, _endings(name)), "") for name in names} - {""}
    return [*names, rf"re:(.*\.)?({'|'.join(sorted(endings))})$"] if endings else names


def _with_first_experts(layers: Collection[str], others: Collection[str]) -> set[str]:
    """vLLM asks after a module's experts by three names, however they are stored."""
    modules = set(map(_experts_of, layers)) - set(map(_experts_of, others)) - {""}
    return {*layers, *(f"{at}.0.{part}_proj" for at in modules for part in ("gate", "up", "down"))}


def _experts_of(name: str) -> str:
    """The module of routed experts that `name` is in, or nothing."""
    found = re.match(r"(.*\.)?experts(?=\.)", name)
    return found[0] if found else ""


def _endings(layer: str) -> Iterator[str]:
    """Patterns for a name from its block's number on, or from further back, the widest first."""
    words = layer.split(".")
    block = next((i for i, word in enumerate(words[:-1]) if word.isdigit()), -1)
    exact = [re.escape(word) for word in words]
    for parts in [r"\d+" if word.isdigit() else word for word in exact], exact:
        for start in range(block, -1, -1):
            yield r"\.".join(parts[start:])


def expert_rows(part: str, rows: int, model_type: object) -> dict[str, slice]:
    """The linear layers that one expert's `part` holds, each with its outputs among `rows`."""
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
