"""Which tensors of a dense checkpoint `convert` quantises, and the linear layers that they hold."""

import fnmatch
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp4._checkpoints import engines, layer_names
from jax_fp4._checkpoints.checkpoint import dig
from jax_fp4._checkpoints.stored import Stored
from jax_fp4_kernels.core.format import FORMATS

# A norm's weight is a matrix if it has a row for each head, as in Command R+, or for each expert.
_NORM = re.compile(r"norm\d*(\.scale|\.shift)?$", re.IGNORECASE)
_DRAFT_HEAD = re.compile(r"(shared_head\.head|eh_proj)$")  # vLLM takes these only dense.
# The linear layers of these models are Conv1D modules, whose weights are `[K, N]`.
CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_ELEMENTS_AT_ONCE = 1 << 20  # Bounds the float32 temporaries of quantising.


@dataclass(frozen=True)
class Part:
    """One array of the output: a source tensor, or some rows of one of its experts.

    Attributes:
        transposed: whether the last two axes of `tensor` are to be swapped.
    """

    name: str
    tensor: Stored
    rows: slice | None = None
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.tensor.shape
        if self.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        return shape if self.rows is None else (len(range(shape[0])[self.rows]), *shape[1:])

    def read(self) -> np.ndarray:
        return self.select(self.tensor.read())

    def select(self, values: np.ndarray) -> np.ndarray:
        """A view of this part within `values`, which has `tensor`'s shape."""
        values = values.mT if self.transposed else values
        return values if self.rows is None else values[self.rows]

    def experts(self) -> list["Part"]:
        """The matrices of a stack."""
        return [replace(self, tensor=self.tensor.at(i)) for i in range(self.shape[0])]

    def runs(self) -> Iterator[np.ndarray]:
        """The rows of a matrix, or of a stack of them, a few at a time."""
        if self.rows is None and not self.transposed:
            yield from (run for _, run in self.tensor.chunks(_ELEMENTS_AT_ONCE))
        elif len(self.shape) == 3:
            for expert in self.experts():
                yield from expert.runs()
        else:
            values, step = self.read(), max(_ELEMENTS_AT_ONCE // self.shape[1], 1)
            yield from (values[start : start + step] for start in range(0, len(values), step))


@dataclass(frozen=True)
class Plan:
    """What `convert` will do with each of the source's `tensors`, by its name.

    Attributes:
        reasons: for each tensor of two axes or more, why it stays dense, or None if it does not.
        parts: the arrays that each tensor becomes.
    """

    tensors: list[Stored]
    reasons: dict[str, str | None]
    parts: dict[str, list[Part]]

    @functools.cached_property
    def weights(self) -> dict[str, Part]:
        """The arrays to quantise, by their names in the output."""
        chosen = (name for name, why in self.reasons.items() if why is None)
        return {part.name: part for name in chosen for part in self.parts[name]}

    def output(self, format: str, config: dict[str, Any]) -> engines.Output:
        names = [part.name for name in self.reasons for part in self.parts[name]]
        formats = dict.fromkeys(names) | dict.fromkeys(self.weights, format)
        return engines.Output(formats, config, splits_stacks=names != [*self.reasons])


def choose(
    path: Path,
    tensors: list[Stored],
    config: dict[str, Any],
    format: str,
    skip: Sequence[str],
    gpt_oss_form: bool,
) -> Plan:
    """Chooses the layers to quantise.

    Args:
        gpt_oss_form: whether to quantise only the experts, and to keep them stacked.
    """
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
        if not is_matrix or not floating or _NORM.search(layer):
            return "not a linear layer"
        if gpt_oss_form and tensor.name not in split:
            return "gpt-oss is published with only its experts in FP4"
        if not layer_names.IN_A_BLOCK.search(layer):
            return "outside the numbered blocks"
        if layer_names.TABLE_OR_ROUTER.search(layer):
            return "a table or a router"
        if layer_names.NAMED_LIKE_A_WEIGHT.search(tensor.name):
            return "transformers cannot load a layer of this name in FP4"
        if _DRAFT_HEAD.search(layer):
            return "part of a draft head"
        if part.shape[1] % FORMATS[format].block_size:
            return f"K is not a multiple of {FORMATS[format].block_size}"
        return None

    parts = {tensor.name: [Part(tensor.name, tensor)] for tensor in tensors}
    has_conv1d = config.get("model_type") in CONV1D_MODELS
    parts |= {  # These are written as `[N, K]`, whether or not they are quantised.
        t.name: [Part(t.name, t, transposed=True)]
        for t in tensors
        if has_conv1d and len(t.shape) == 2 and _CONV1D.search(t.name)
    }
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    split = {t.name: found for t in matrices.values() if (found := _experts(t, shapes, config))}
    reasons = {
        tensor.name: reason(layer, tensor, (split.get(tensor.name) or parts[tensor.name])[0])
        for layer, tensor in matrices.items()
    }
    if all(reasons.values()):
        causes = "; ".join(sorted({str(why) for why in reasons.values()})) or "no matrices"
        raise ValueError(f"{path} has no linear layer to quantise ({causes}).")
    if gpt_oss_form:
        stacks = {name: found[0] for name, found in split.items() if len(found[0].shape) == 2}
        if format != "mxfp4" or any(reasons[name] for name in stacks):
            raise ValueError(
                "Engines read gpt-oss only as it is published, with all its experts in MXFP4. "
                "Leave out --format and --skip, or pass --engine jax --format nvfp4."
            )
        for name, first in stacks.items():
            parts[name] = [replace(parts[name][0], transposed=first.transposed)]
        return Plan(tensors, reasons, parts)
    # If any stack of a module's experts is split into linear layers, all are, and their biases too.
    modules = {name.rpartition("experts.")[0] for name in split if reasons[name] is None}
    split = {n: found for n, found in split.items() if n.rpartition("experts.")[0] in modules}
    return Plan(tensors, reasons, parts | split)


def _experts(
    tensor: Stored, shapes: dict[str, tuple[int, ...]], config: dict[str, Any]
) -> list[Part]:
    """The weights or biases of each expert's linear layers, if `tensor` is a stack of them."""
    name = layer_names.STACKED.fullmatch(tensor.name)
    if name is None or not name["part"].endswith("_proj") or not tensor.nbytes:
        return []
    leaf = (name["leaf"] or ".weight")[1:]
    if len(tensor.shape) != {"weight": 3, "bias": 2}.get(leaf):
        return []
    hidden = dig(config, "text_config", "hidden_size") or config.get("hidden_size")
    transposed = leaf == "weight" and layer_names.inputs_come_first(
        tensor.name, shapes, engines.model_types(config), hidden
    )
    layers = layer_names.expert_rows(
        name["part"], tensor.shape[1 + transposed], config.get("model_type")
    )
    return [
        Part(f"{name['layer']}.{i}.{layer}.{leaf}", tensor.at(i), rows, transposed)
        for i in range(tensor.shape[0])
        for layer, rows in layers.items()
    ]
