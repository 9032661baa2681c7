"""Layers that scale or rotate their input, or add a low-rank correction to their output.

Such a layer computes `u @ w.T + (u @ a.T) @ b.T`, where `u = (x * scale) @ blockdiag(rotation)`.
An FP4 weight stays packed, inside a `Transformed`. Any other weight has all this folded into it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._checkpoints.checkpoint import Checkpoint
from jax_fp4._checkpoints.stored import Entry, Stored

# ModelOpt's diffusion export and its LLM export give SVDQuant's factors different names.
_FACTOR_STEMS = ("svdquant_lora_", "weight_quantizer._svdquant_lora_")


@dataclass(frozen=True)
class Rotation:
    """A matrix that multiplies each run of a layer's inputs.

    Attributes:
        is_signs: whether it holds ones and minus ones, to be divided by the root of its size.
        permutation: an order in which to take both its rows and its columns.
    """

    matrix: Stored
    is_signs: bool
    transposed: bool = False
    permutation: Stored | None = None

    def read(self) -> np.ndarray:
        values = _finite(self.matrix)
        if self.is_signs:
            if (np.abs(values) != 1).any():
                raise self.matrix.fault("must hold only 1 and -1, as a Hadamard matrix does.")
            values /= np.float32(math.sqrt(len(values)))
        if self.permutation:
            order = self.permutation.read()
            if order.dtype.kind not in "iu" or sorted(order.ravel()) != list(range(len(values))):
                raise self.permutation.fault(f"is not a permutation of {len(values)} channels.")
            values = values[np.ix_(order.ravel(), order.ravel())]
        return np.ascontiguousarray(values.T) if self.transposed else values


# Gives the rotation of a weight's layer, or None. It raises ValueError if a part is missing.
RotationFinder = Callable[[Entry], Rotation | None]


def attach(
    checkpoint: Checkpoint, weights: list[Entry], find: RotationFinder | None
) -> list[Entry]:
    """`weights` with their layers' transforms, and each dense weight that has a transform."""
    taken = {part.name for weight in weights for part in weight.parts}
    dense = [
        Entry.dense(tensor)
        for name, tensor in checkpoint.tensors.items()
        if name not in taken and name.endswith(".weight") and len(tensor.shape) == 2
        if jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize > 1
    ]

    def attached(weight: Entry) -> Entry:
        try:
            return weight if weight.error else _attached(checkpoint, weight, find)
        except ValueError as error:
            return weight.refused(error)

    return [*map(attached, weights), *(new for old in dense if (new := attached(old)) is not old)]


def _attached(checkpoint: Checkpoint, weight: Entry, find: RotationFinder | None) -> Entry:
    layer, data = weight.name.removesuffix(".weight"), weight.parts[0]
    scale = checkpoint.find(f"{layer}.pre_quant_scale", f"{layer}.input_prescale")
    names = [[f"{layer}.{stem}{side}" for stem in _FACTOR_STEMS] for side in "ab"]
    has_factors = checkpoint.find(*names[0], *names[1])
    factors = [checkpoint.companion(data, *own) for own in names] if has_factors else []
    rotation = find(weight) if find else None
    if checkpoint.is_one_shard and len(weight.parts) > 1:
        algorithms = str(checkpoint.config)
        needs_scale = any(w in algorithms for w in ("_AWQ", "_SVD", "'use_input_prescale': True"))
        if (needs_scale and not scale) or ("_SVD" in algorithms and not factors):
            raise data.fault("may have an input transform in another shard. Load their folder.")
    if not (scale or factors or rotation):
        return weight

    *batch, n, k = weight.shape
    if scale:
        _require_shape(scale, weight, (k,))
    if factors:
        rank = (1, 1, *factors[0].shape)[-2]
        _require_shape(factors[0], weight, (rank, k))
        _require_shape(factors[1], weight, (n, rank))
    if rotation:
        size = (0, *rotation.matrix.shape)[-1]
        if not size or rotation.matrix.shape != (size, size) or k % size:
            raise rotation.matrix.fault(
                f"must be a square matrix whose size divides K = {k} of {weight.name!r}; got "
                f"{rotation.matrix.describe()}. Export the model again with such a rotation size."
            )

    def for_each_matrix(values: np.ndarray, rank: int) -> np.ndarray:
        return np.ascontiguousarray(np.broadcast_to(values, (*batch, *values.shape[-rank:])))

    def read() -> Any:
        w: Any = weight.read()
        low_rank: list[Any] = [for_each_matrix(_finite(factor).mT, 2) for factor in factors]
        scales = for_each_matrix(_finite(scale), 1) if scale else None
        matrix = for_each_matrix(rotation.read(), 2) if rotation else None
        if not isinstance(w, FP4Array):
            return _folded(w, low_rank, scales, matrix)
        if scales is None and matrix is None:  # A correction alone would look like a LoRA adapter.
            scales = np.ones((*batch, k), np.float32)
        return Transformed(Adapted(w, *low_rank) if low_rank else w, scales, matrix)

    others = scale, *factors, *((rotation.matrix, rotation.permutation) if rotation else ())
    return replace(weight, parts=(*weight.parts, *filter(None, others)), read=read)


def _require_shape(tensor: Stored, weight: Entry, shape: tuple[int, ...]) -> None:
    if tensor.shape not in (shape, weight.shape[:-2] + shape) or not all(shape):
        raise tensor.fault(
            f"must have shape {list(shape)} for {weight.name!r}, which is {list(weight.shape)}; "
            f"got {tensor.describe()}."
        )


def _finite(tensor: Stored) -> np.ndarray:
    values = tensor.read().astype(np.float32)
    if not np.isfinite(values).all():
        raise tensor.fault("holds NaN or infinity.")
    return values


def _folded(
    w: np.ndarray, low_rank: list[np.ndarray], scale: np.ndarray | None, rotation: np.ndarray | None
) -> np.ndarray:
    values = w.astype(np.float32)
    if low_rank:
        values += (low_rank[0] @ low_rank[1]).mT
    if rotation is not None:
        values = (values.reshape(*w.shape[:-2], -1, rotation.shape[-1]) @ rotation.mT).reshape(
            w.shape
        )
    if scale is not None:
        values *= scale[..., None, :]
    return values.astype(w.dtype)
