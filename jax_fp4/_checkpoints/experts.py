"""Stacks the arrays `X.experts.{i}.Y` of all the experts into one, `X.experts.Y`."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from jax_fp4._arrays.joining import stack as stack_weights
from jax_fp4._checkpoints.stored import Entry, aligned_empty, fault
from jax_fp4_kernels.core.format import FORMATS

EXPERT = re.compile(r"(?P<layer>(.*\.)?experts)\.(?P<number>0|[1-9][0-9]{0,5})\.(?P<rest>.+)")


def stacked(entries: list[Entry], declared: Collection[int], is_one_shard: bool) -> list[Entry]:
    """`entries`, with those of experts stacked.

    Args:
        declared: the numbers of experts that the model's configuration gives.
        is_one_shard: whether other shards, which were not read, may hold more experts.
    """
    others = []
    groups: dict[tuple[str, str], dict[int, Entry]] = {}
    counts: dict[str, int] = {}
    for entry in entries:
        if name := EXPERT.fullmatch(entry.name):
            layer, number = name["layer"], int(name["number"])
            groups.setdefault((layer, name["rest"]), {})[number] = entry
            counts[layer] = max(counts.get(layer, 0), number + 1)
        else:
            others.append(entry)
    for layer, seen in counts.items():
        counts[layer] = min((count for count in declared if count >= seen), default=seen)
    stacks = [_stack(*name, group, counts[name[0]]) for name, group in groups.items()]
    if is_one_shard and stacks and not declared:
        raise ValueError(
            f"{stacks[0].parts[0].file} is one of several shards, and the others may hold more "
            "experts. With `stack_experts`, load their folder."
        )
    return others + stacks


def stacked_name(name: str) -> str:
    return EXPERT.sub(r"\g<layer>.\g<rest>", name)


def _stack(layer: str, rest: str, group: dict[int, Entry], count: int) -> Entry:
    experts = tuple(group[number] for number in sorted(group))
    first = experts[0]
    error = next((expert.error for expert in experts if expert.error), None)
    missing = next((number for number in range(count) if number not in group), None)
    odd = next((e for e in experts if (e.kind, e.shape) != (first.kind, first.shape)), None)
    advice = "leave these out with `exclude=`, and load them without `stack_experts`"
    if error is None and missing is not None:
        error = fault(
            first.parts[0].file,
            f"{layer}.{missing}.{rest}",
            f"is missing, so {count} experts cannot be stacked. Load every shard; or {advice}.",
        )
    if error is None and odd is not None:
        error = fault(
            odd.parts[0].file,
            odd.name,
            f"is {odd.kind} {list(odd.shape)}, and cannot be stacked with {first.name!r}, which is "
            f"{first.kind} {list(first.shape)}: {advice}.",
        )
    return Entry(
        f"{layer}.{rest}",
        tuple(part for expert in experts for part in expert.parts),
        (count, *first.shape),
        first.kind,
        functools.partial(_read, experts, range(count)),
        tuple(dict.fromkeys(stacked_name(name) for e in experts for name in e.unapplied)),
        error,
        experts,
    )


def read_local(entry: Entry, sharding: Sharding) -> Any:
    """The stack, with only those FP4 experts filled in that this process's devices hold."""
    everything = range(len(entry.experts))
    try:
        indices = sharding.addressable_devices_indices_map(entry.shape).values()
    except (ValueError, AssertionError, IndexError):  # `device_put` reports a bad sharding.
        return entry.read()
    local = {number for index in indices if index for number in everything[index[0]]}
    return _read(entry.experts, local if local and entry.kind in FORMATS else everything)


def _read(experts: Sequence[Entry], numbers: Collection[int]) -> Any:
    if experts[0].kind in FORMATS and len({len(expert.parts) for expert in experts}) > 1:
        # Only some have an input transform or a global scale. The others get neutral ones.
        return jax.device_get(stack_weights([expert.read() for expert in experts]))
    stack: Any = None
    for number in sorted(numbers):
        expert = experts[number].read()
        if stack is None:  # Pages that are never written take no memory.
            stack = jax.tree.map(lambda x: aligned_empty((len(experts), *x.shape), x.dtype), expert)
        if _form(stack, 1) != _form(expert, 0):
            raise (
                experts[number]
                .parts[0]
                .fault("is scaled unlike the experts before it. Load it without `stack_experts`.")
            )
        for whole, leaf in zip(jax.tree.leaves(stack), jax.tree.leaves(expert), strict=True):
            whole[number] = leaf
    return stack


def _form(array: Any, axes_to_skip: int) -> Any:
    """What the experts of one stack must have in common."""
    leaves, structure = jax.tree.flatten(array)
    return structure, [leaf.shape[axes_to_skip:] for leaf in leaves]
