"""How vLLM and transformers expect a model's layers to be named and scaled."""

import re
import warnings
from collections.abc import Collection, Iterable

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


def joined(weights: Iterable[str]) -> dict[str, list[str]]:
    """For each weight's name, those of the weights that it is joined with, itself included."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in weights:
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        groups.setdefault((parent, _GROUP_OF.get(layer, layer)), []).append(name)
    return {name: group for group in groups.values() for name in group}


def warn_of_mixed_groups(kinds: dict[str, str | None]) -> None:
    """`kinds` has the format of each matrix, or None for a dense one."""
    for group in joined(kinds).values():
        if len({kinds[name] for name in group}) > 1:
            warnings.warn(
                f"vLLM joins {', '.join(group)} into one layer, and refuses them unless all are "
                "dense or all have one format.",
                CheckpointWarning,
                stacklevel=3,
            )
            return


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
