"""From operands with named axes to the stacks of matrices that kernels take.

A product is an einsum: each axis but the contracted one, which is last, has a label. Here the
labels are sorted into batch, M and N so that, in the usual cases, reshapes are all it takes.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_fp4._arrays.array import FP4Array, stored_shape, with_layout
from jax_fp4._arrays.operand import as_operand, flat_global_scale
from jax_fp4._arrays.parts import extend
from jax_fp4_kernels.core.problem import Matmul, Operand, Quantization

Names = tuple[str, ...]


class Operands(NamedTuple):
    """The arrays of a product. FP4 ones have `axis=-1`.

    Attributes:
        a_global: a global scale given for quantising `a`, whose shape is a prefix of `a`'s.
    """

    a: Any
    b: FP4Array
    a_global: Any = None
    bias: Any = None


@dataclass(frozen=True)
class Axes:
    """The labels of the operands, without K, and of the result, which has them all."""

    a: Names
    b: Names
    out: Names
    bias: Names = ()

    def sizes(self, operands: Operands) -> dict[str, int]:
        shapes = (*operands.a.shape[:-1], *operands.b.shape[:-1])
        return dict(zip((*self.a, *self.b), shapes, strict=True))


@dataclass(frozen=True)
class Stacked:
    """A product as a `Matmul` without its bias.

    Attributes:
        order: the labels of the output's axes, once batch, M and N are taken apart.
        columns: the labels that make up N.
        converted: the layout of an operand whose axes could not be arranged in it.
    """

    problem: Matmul
    inputs: dict[str, jax.Array]
    order: Names
    columns: Names
    converted: str | None


def stack(operands: Operands, axes: Axes, out_dtype: str, quantize: Quantization | None) -> Stacked:
    sizes = axes.sizes(operands)
    batch, rows, columns = _sort_labels(operands, axes, sizes)
    converted = None
    inputs: dict[str, jax.Array] = {}
    stacked = {}
    for name, x, have, own in ("a", operands.a, axes.a, rows), ("b", operands.b, axes.b, columns):
        held = tuple(label for label in batch if label in have)
        batched = math.prod(sizes[label] for label in held) != 1
        lead = batch if batched else held
        want, shape = lead + own, tuple(sizes[label] for label in lead + own)
        if isinstance(x, FP4Array):
            if x.layout != "plain" and own != have[-1:]:
                converted, x = x.layout, with_layout(x, "plain")
            x = _arrange_fp4(x, have, want, sizes)
            stacked[name], buffers = as_operand(x, name, len(lead), batched)
            inputs |= buffers
            continue
        stacked[name] = Operand(x.dtype.name, batched=batched)
        inputs[name] = arrange(x, have, want, sizes).reshape(
            math.prod(shape[: len(lead)]), math.prod(shape[len(lead) :]), x.shape[-1]
        )
        if quantize is not None and operands.a_global is not None:
            scale = _arrange_prefix(operands.a_global, have, want, sizes)
            covers, inputs["a_global"] = flat_global_scale(scale, shape, len(lead))
            quantize = dataclasses.replace(quantize, global_scale=covers)

    count, m, n = (math.prod(sizes[label] for label in part) for part in (batch, rows, columns))
    k = stored_shape(operands.b)[-1]
    problem = Matmul(count, m, n, k, stacked["a"], stacked["b"], out_dtype, quantize_a=quantize)
    return Stacked(problem, inputs, batch + rows + columns, columns, converted)


def _sort_labels(
    operands: Operands, axes: Axes, sizes: dict[str, int]
) -> tuple[Names, Names, Names]:
    """The labels of batch, M and N. `b` is never reordered, so the batch is a prefix of its own."""
    a, b = operands.a, operands.b
    least = max((i + 1 for i, label in enumerate(axes.b) if label in axes.a), default=0)
    if b.layout != "plain":
        least = max(least, len(axes.b) - 1)
    if b.global_scale is not None and b.global_scale.ndim < len(axes.b):
        least = max(least, b.global_scale.ndim)  # One per matrix need not become one per row.
    rows = tuple(label for label in axes.a if label not in axes.b)

    def spread(labels: Names) -> list[str]:
        return [label for label in labels if sizes[label] != 1]

    in_place = (
        cut
        for cut in range(least, len(axes.b))
        if spread(axes.b[:cut] + rows + axes.b[cut:]) == spread(axes.out)
    )
    cut = next(in_place, least)
    batch = axes.b[:cut]
    if isinstance(a, FP4Array) and a.layout != "plain" and not spread(batch):
        batch, rows = batch + rows[:-1], rows[-1:]  # Tiled matrices cannot be joined into one.
    return batch, rows, axes.b[cut:]


def arrange(x: jax.Array, have: Names, want: Names, sizes: dict[str, int]) -> jax.Array:
    """Transposes and broadcasts the leading axes of `x` from the labels `have` to `want`."""
    if have == want:
        return x
    kept = [label for label in want if label in have]
    x = x.transpose(*map(have.index, kept), *range(len(have), x.ndim))
    shape = (*(sizes[label] for label in want), *x.shape[len(have) :])
    return lax.broadcast_in_dim(x, shape, (*map(want.index, kept), *range(len(want), len(shape))))


def _arrange_prefix(scale: jax.Array, have: Names, want: Names, sizes: dict[str, int]) -> jax.Array:
    if have[: scale.ndim] == want[: scale.ndim]:
        return scale
    return arrange(extend(scale, tuple(sizes[label] for label in have)), have, want, sizes)


def _arrange_fp4(w: FP4Array, have: Names, want: Names, sizes: dict[str, int]) -> FP4Array:
    end = None if w.layout == "plain" else -1  # Rows of tiles stay last, and are not `sizes` long.
    return dataclasses.replace(
        w,
        data=arrange(w.data, have[:end], want[:end], sizes),
        scales=arrange(w.scales, have[:end], want[:end], sizes),
        global_scale=(
            None if w.global_scale is None else _arrange_prefix(w.global_scale, have, want, sizes)
        ),
    )
