"""Checks a checkpoint against the counts in its config.json, to notice a missing shard."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeGuard

from jax_fp4._checkpoints import files
from jax_fp4._checkpoints.stored import Stored

_LAYER = re.compile(r"(?P<stack>\D*\b(layers?|h|\w*blocks?))\.(?P<number>\d{1,6})\.")
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def experts(config: dict[str, Any]) -> set[int]:
    """The numbers of routed experts that a layer of the model may have."""
    return set(_values(config, _EXPERT_COUNTS))


def check_series(shards: Collection[Path], tensors: Collection[Stored]) -> None:
    """Raises if the first or the last of some numbered shards is missing, and no index says so.

    Writers number N shards from 1 to N, from 0 to N - 1 or, as gpt-oss does, from 0 to N. The names
    alone therefore cannot show that shard 0 or shard N is missing.
    """
    ends = (end for shard in shards for end in files.series_ends(shard))
    absent = next((end for end in ends if not end.is_file()), None)
    if absent is None:
        return
    config = files.read_config(absent.parent)
    text_config = config.get("text_config")
    config |= text_config if isinstance(text_config, dict) else {}
    count = next((config[key] for key in _LAYER_COUNTS if _is_count(config.get(key))), None)
    problem = _missing_layer(tensors, count) or _missing_table(tensors, config)
    is_last = absent == files.series_ends(absent)[-1]
    if is_last and count is None:
        problem = f"The shards count from zero, and no {files.CONFIG} gives the number of layers"
    if problem:
        raise FileNotFoundError(
            f"{absent} is missing. {problem}. Download the whole checkpoint, with its index."
        )


def _missing_layer(tensors: Collection[Stored], count: int | None) -> str | None:
    stacks: dict[str, set[int]] = defaultdict(set)
    for tensor in tensors:
        if layer := _LAYER.match(tensor.name):
            stacks[layer["stack"]].add(int(layer["number"]))
    if not stacks:
        return None
    # A model may have several stacks of layers, such as a vision tower beside its decoder.
    first_absent = {name: min({*range(len(seen) + 1)} - seen) for name, seen in stacks.items()}
    if max(first_absent.values()) >= (count or 1):
        return None
    longest = max(stacks, key=lambda name: len(stacks[name]))
    return f"The other shards do not hold '{longest}.{first_absent[longest]}'"


def _missing_table(tensors: Collection[Stored], config: dict[str, Any]) -> str | None:
    """The first and the last shard often hold only the embedding table or the head."""
    size = config.get("vocab_size")
    if not _is_count(size):
        return None
    has_head = "CausalLM" in str(config.get("architectures", "CausalLM"))
    wanted = 2 if has_head and config.get("tie_word_embeddings") is False else 1
    found = sum(len(tensor.shape) == 2 and max(tensor.shape) >= size for tensor in tensors)
    return None if found >= wanted else "The other shards lack the embedding table or the head"


def _values(config: Any, keys: Collection[str]) -> Iterator[int]:
    for key, value in config.items() if isinstance(config, dict) else ():
        yield from [value] if key in keys and _is_count(value) else _values(value, keys)


def _is_count(value: Any) -> TypeGuard[int]:
    return type(value) is int and value > 0
