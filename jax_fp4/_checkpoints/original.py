"""Checks that the arrays to export are those that the original model has."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jax_fp4._checkpoints import experts, layer_names, leftovers
from jax_fp4._checkpoints.compressed_folder import Item
from jax_fp4._checkpoints.load import list_entries

# Tables that libraries compute again, and that old checkpoints store all the same.
_RECOMPUTED = re.compile(r"(inv_freq|position_ids)$")


def check(items: Sequence[Item], folder: Path) -> None:
    """Raises unless `items` have the names and shapes of the checkpoint in `folder`, if it has one.

    Engines skip a name that they do not know, and leave a missing weight random.
    """
    if not any(folder.glob("[!.]*.safetensors")):
        return
    shapes = {item.name: item.shape for item in items}
    packed = {item.name for item in items if item.format}
    own = {entry.name: entry.shape for entry in list_entries(folder)}
    ours, theirs = _by_layer(shapes), _by_layer(own)
    if spare := sorted(ours[key] for key in ours.keys() - theirs.keys()):
        raise ValueError(
            f"The model in {folder} has no {_listed(spare)}. Use its names, which jax_fp4.load "
            "gives, and leave out a head that is tied to the embedding."
        )
    if missing := sorted(theirs[key] for key in theirs.keys() - ours.keys()):
        raise ValueError(
            f"`arrays` lacks {_listed(missing)}, which an engine would leave random. To keep the "
            f"original values, add them from jax_fp4.load({str(folder)!r}, include=...)."
        )
    for name in ours.values():
        stored, wanted = shapes[name], own.get(name, shapes[name])
        # gpt-oss stores its experts as `[E, K, N]` when dense, and as `[E, N, K]` in FP4.
        if stored != wanted and not (name in packed and (stored[0], *stored[:0:-1]) == wanted):
            raise ValueError(
                f"`arrays[{name!r}]` would be stored as {list(stored)}, but the model in "
                f"{folder} has {list(wanted)}. A dense array must be transposed as the model's "
                "is, and an FP4 weight must have its blocks along the layer's input."
            )


def _by_layer(names: Iterable[str]) -> dict[str, str]:
    """Each name that matters, under a key that is the same however the experts are stored."""
    found = {}
    for name in names:
        if leftovers.BOOKKEEPING.search(name) or _RECOMPUTED.search(name):
            continue
        stack = layer_names.STACKED.fullmatch(experts.stacked_name(name))
        if stack is None:
            found[name] = name
            continue
        for part in layer_names.expert_rows(stack["part"], 0, None):
            found[f"{stack['layer']}.{part}.{(stack['leaf'] or '.weight')[1:]}"] = name
    return found


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more
