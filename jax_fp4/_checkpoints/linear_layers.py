"""Which tensors of a dense checkpoint `convert` quantises, and the linear layers that they hold."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp4._checkpoints import compressed_folder, engines
from jax_fp4._checkpoints.checkpoint import dig
from jax_fp4._checkpoints.stored import Stored
from jax_fp4_kernels.core.format import FORMATS

# A checkpoint does not record its modules' classes, so linear layers are known by their names.
_TABLE_OR_ROUTER = re.compile(r"embed|relative_attention_bias|(^|[._])router(\.|$)|[._]gate$")
_DRAFT_HEAD = re.compile(r"(shared_head\.head|eh_proj)$")  # vLLM takes these only dense.
_ELEMENTS_AT_ONCE = 1 << 20  # Bounds the float32 temporaries of quantising.


@dataclass(frozen=True)
class Part:
    """One array of the output: a source tensor, or some rows of one of its experts."""

    name: str
    tensor: Stored
    rows: slice | None = None
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.tensor.shape[::-1] if self.transposed else self.tensor.shape
        return shape if self.rows is None else (len(range(shape[0])[self.rows]), *shape[1:])

    def read(self) -> np.ndarray:
        values = self.tensor.read().T if self.transposed else self.tensor.read()
        return values if self.rows is None else values[self.rows]

    def runs(self) -> Iterator[np.ndarray]:
        """The rows of a matrix, a few at a time."""
        if self.rows is None:
            return (run for _, run in self.tensor.chunks(_ELEMENTS_AT_ONCE))
        values, step = self.read(), max(_ELEMENTS_AT_ONCE // self.shape[1], 1)
        return (values[start : start + step] for start in range(0, len(values), step))


def choose(
    path: Path, tensors: list[Stored], config: dict[str, Any], format: str, skip: Sequence[str]
) -> tuple[dict[str, str | None], dict[str, list[Part]]]:
    """Why each tensor of two axes or more stays dense, or None; and what each tensor becomes."""
    matrices = {t.name.removesuffix(".weight"): t for t in tensors if len(t.shape) >= 2}
    for pattern in skip:
        if not fnmatch.filter(matrices, pattern):
            raise ValueError(
                f"The pattern {pattern!r} matches no layer of {path}. It must match a whole "
                f"name, as '*.down_proj' does; the last one here is {max(matrices, default='')!r}."
            )

    def reason(layer: str, tensor: Stored, part: Part) -> str | None:
        if any(fnmatch.fnmatch(layer, pattern) for pattern in skip):
            return "skipped"
        floating = tensor.dtype.name in ("bfloat16", "float16", "float32")
        is_matrix = len(part.shape) == 2 and part.name.endswith(".weight") and all(part.shape)
        if not is_matrix or not floating:
            return "not a linear layer"
        if not engines.IN_A_BLOCK.search(layer):
            return "outside the numbered blocks"
        if _TABLE_OR_ROUTER.search(layer):
            return "a table or a router"
        if _DRAFT_HEAD.search(layer):
            return "part of a draft head"
        if part.shape[1] % FORMATS[format].block_size:
            return f"K is not a multiple of {FORMATS[format].block_size}"
        return None

    parts = {tensor.name: [Part(tensor.name, tensor)] for tensor in tensors}
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    split = {t.name: found for t in matrices.values() if (found := _experts(t, shapes, config))}
    reasons = {
        tensor.name: reason(layer, tensor, (split.get(tensor.name) or parts[tensor.name])[0])
        for layer, tensor in matrices.items()
    }
    if all(reasons.values()):
        causes = "; ".join(sorted({str(why) for why in reasons.values()})) or "no matrices"
        raise ValueError(f"{path} has no linear layer to quantise ({causes}).")
    # A module's experts are all linear layers or all stacked, and so are their biases.
    modules = {name.rpartition("experts.")[0] for name in split if reasons[name] is None}
    return reasons, parts | {
        n: p for n, p in split.items() if n.rpartition("experts.")[0] in modules
    }


def _experts(
    tensor: Stored, shapes: dict[str, tuple[int, ...]], config: dict[str, Any]
) -> list[Part]:
    """The weights or biases of each expert's linear layers, if `tensor` stacks such."""
    name = engines.STACKED.fullmatch(tensor.name)
    if name is None or not name["part"].endswith("_proj") or not tensor.nbytes:
        return []
    leaf = (name["leaf"] or ".weight")[1:]
    if len(tensor.shape) != {"weight": 3, "bias": 2}.get(leaf):
        return []
    hidden = dig(config, "text_config", "hidden_size") or config.get("hidden_size")
    transposed = leaf == "weight" and engines.inputs_come_first(
        tensor.name, shapes, compressed_folder.model_types(config), hidden
    )
    layers = engines.expert_rows(
        name["part"], tensor.shape[1 + transposed], config.get("model_type")
    )
    return [
        Part(f"{name['layer']}.{i}.{layer}.{leaf}", tensor.at(i), rows, transposed)
        for i in range(tensor.shape[0])
        for layer, rows in layers.items()
    ]
