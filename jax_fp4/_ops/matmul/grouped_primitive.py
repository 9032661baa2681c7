"""The `fp4_grouped_matmul` primitive and its transpose, with their rules.

Every device gets all the group sizes, and works out which of its rows go to which of its experts.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.operand import as_operand, flat_global_scale
from jax_fp4._arrays.shardings import leaf_labels, leaf_pieces
from jax_fp4._backend import serve
from jax_fp4._ops.matmul import dgrad
from jax_fp4._ops.matmul.dense_primitive import operand_axes
from jax_fp4._ops.matmul.stacking import Axes, Operands
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.rules import (
    add_tangents,
    explicit_sharding,
    is_zero,
    linear_jvp,
    place_like,
)
from jax_fp4._primitive.signature import Result, Signature, Split
from jax_fp4._reference.groups import by_expert, group_ends
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Operand, Quantization

grouped_p = primitive.define("fp4_grouped_matmul")
transpose_p = primitive.define("fp4_grouped_matmul_transpose")

_AXES = Axes(a=("m",), b=("expert", "n"), out=("m", "n"), bias=("expert", "n"))


def grouped_product(
    operands: Operands,
    sizes: jax.Array,
    out_dtype: str,
    quantize: Quantization | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """Rows of `a [M, K]` times their experts in `b [G, N, K]`, plus `bias [G, N]`."""
    leaves, tree = jax.tree.flatten(operands)
    return primitive.bind(grouped_p, Grouped(tree, out_dtype, quantize, kernel), *leaves, sizes)[0]


def clamped(sizes: jax.Array, rows: int) -> jax.Array:
    """Group sizes clamped to zero and to the rows left."""
    return jnp.diff(group_ends(sizes, rows), prepend=jnp.zeros(1, sizes.dtype))


def _own_groups(sizes: jax.Array, split: Split, rows: int, experts: int) -> tuple[jax.Array, Any]:
    """How many of this shard's rows go to each of its experts, and the first such row.

    That row is None if the experts are not cut.
    """
    if "m" in split:
        ends = group_ends(sizes, rows * lax.axis_size(split["m"]))
        ends = jnp.clip(ends - rows * lax.axis_index(split["m"]), 0, rows)
        sizes = jnp.diff(ends, prepend=jnp.zeros(1, ends.dtype))
    if "expert" not in split:
        return sizes, None
    sizes, first = clamped(sizes, rows), experts * lax.axis_index(split["expert"])
    before = jnp.where(jnp.arange(sizes.size) < first, sizes, 0).sum(dtype=jnp.int32)
    return lax.dynamic_slice_in_dim(sizes, first, experts), before


def _membership(sizes: jax.Array, rows: int) -> jax.Array:
    """`[rows, G]`: whether a row belongs to an expert."""
    ends = group_ends(sizes, rows)[None]
    row = jnp.arange(rows, dtype=jnp.int32)[:, None]
    return (row < ends) & (row >= ends - clamped(sizes, rows)[None])


@dataclass(frozen=True)
class Grouped(primitive.Operation):
    """Takes the leaves of `Operands`, then the group sizes."""

    tree: Any
    out_dtype: str
    quantize: Quantization | None
    kernel: str | None

    def signature(self, *leaves: Any) -> Signature:
        operands = self.tree.unflatten(leaves[:-1])
        labels, pieces = operand_axes(operands, _AXES, self.quantize)
        if isinstance(operands.a, FP4Array) and operands.a.layout != "plain":
            pieces["expert"] = 1  # Rows in tiles cannot be rotated to a shard's first expert.
        out = Result((operands.a.shape[0], operands.b.shape[1]), self.out_dtype, _AXES.out)
        return Signature((*labels, (None,)), (out,), pieces)

    def problem(self, *leaves: jax.Array) -> Matmul:
        return self._stacked(self.tree.unflatten(leaves[:-1]), leaves[-1], self.out_dtype)[0]

    def _stacked(
        self, operands: Operands, sizes: jax.Array, dtype: str
    ) -> tuple[Matmul, dict[str, jax.Array]]:
        (a, b, a_global, bias), quantize = operands, self.quantize
        if isinstance(a, FP4Array):
            left, inputs = as_operand(a, "a", 0)
        else:
            left, inputs = Operand(a.dtype.name), {"a": a[None]}
        if quantize is not None and a_global is not None:
            covers, inputs["a_global"] = flat_global_scale(a_global, a.shape[:1], 0)
            quantize = dataclasses.replace(quantize, global_scale=covers)
        right, buffers = as_operand(b, "b", 1)
        inputs |= buffers | {"group_sizes": sizes} | ({} if bias is None else {"bias": bias})
        epilogue = Epilogue(None if bias is None else bias.dtype.name)
        count, n, k = b.shape
        problem = Matmul(count, a.shape[0], n, k, left, right, dtype, epilogue, quantize, True)
        return problem, inputs

    def compute(self, platform: str, split: Split, *leaves: jax.Array) -> list[jax.Array]:
        a, b, a_global, bias = self.tree.unflatten(leaves[:-1])
        m, (experts, n, k) = a.shape[0], b.shape
        if 0 in (m, n, experts):
            return [jnp.zeros((m, n), self.out_dtype)]
        sizes, first = _own_groups(leaves[-1], split, m, experts)
        if first is not None:
            a, a_global = jax.tree.map(
                lambda x: jnp.roll(x, -first, 0) if x.ndim else x, (a, a_global)
            )

        k_axes = split.get("k", ())
        fused = not k_axes and k != 0
        if k == 0:
            out = jnp.zeros((m, n), jnp.float32)
        else:
            operands = Operands(a, b, a_global, bias if fused else None)
            stacked = self._stacked(operands, sizes, self.out_dtype if fused else "float32")
            out = serve.serve(*stacked, platform, self.kernel, k_axes)[0]
        if not fused:
            if bias is not None:
                mine = _membership(sizes, m)
                bias = jnp.where(mine.any(1, keepdims=True), bias[mine.argmax(1)], 0)
            out = serve.finish(out, k_axes, bias, self.out_dtype)
        if first is not None:  # Each row is zero on all shards but one, so this sum is exact.
            out = lax.psum(jnp.roll(out, first, 0), split["expert"])
        return [out]


@dataclass(frozen=True)
class GroupedTranspose(primitive.Operation):
    """Takes the cotangent of a `Grouped`, the leaves of `b` and the group sizes."""

    tree: Any
    dtype: str
    kernel: str | None

    def signature(self, *operands: Any) -> Signature:
        b = self.tree.unflatten(operands[1:-1])
        result = Result((operands[0].shape[0], b.shape[-1]), self.dtype, ("m", "k"))
        labels = (_AXES.out, *leaf_labels(b, _AXES.b), (None,))
        return Signature(labels, (result,), leaf_pieces(b, _AXES.b))

    def compute(self, platform: str, split: Split, *operands: jax.Array) -> list[jax.Array]:
        cotangent, b = operands[0], self.tree.unflatten(operands[1:-1])
        mesh_axes = (*split.get("n", ()), *split.get("expert", ()))
        dtype = "float32" if mesh_axes else self.dtype
        out = jnp.zeros((cotangent.shape[0], b.shape[-1]), dtype)
        if 0 in (cotangent.size, b.size):
            return [out.astype(self.dtype)]
        sizes, first = _own_groups(operands[-1], split, out.shape[0], b.shape[0])

        def pull_back(expert: jax.Array, tile: jax.Array) -> jax.Array:
            own = jax.tree.map(lambda x: x[expert] if x.ndim else x, b)
            axes = Axes(("m",), ("n",), ("m", "n"))
            return dgrad.pull_back(tile, own, axes, dtype, platform, self.kernel)

        out = by_expert(pull_back, sizes, [cotangent], out, 0 if first is None else first)
        return [serve.finish(out, mesh_axes, None, self.dtype)]


def _grouped_jvp(primals: Any, tangents: Any, *, operation: Grouped) -> Any:
    (out,) = grouped_p.bind(*primals, operation=operation)
    operands, sizes, terms = operation.tree.unflatten(primals[:-1]), primals[-1], []
    if not isinstance(operands.a, FP4Array) and not is_zero(tangents[0]):
        linear, kernel = Operands(tangents[0], operands.b), operation.kernel
        kernel = dgrad.kernel_for_tangents(kernel)
        terms.append(grouped_product(linear, sizes, operation.out_dtype, kernel=kernel))
    if operands.bias is not None and not is_zero(tangents[-2]) and sizes.size:
        # A dot, since the transpose of a gather would sum in no fixed order.
        spread = jnp.dot(
            _membership(sizes, out.shape[0]).astype(jnp.float32),
            tangents[-2].astype(jnp.float32),
            precision=lax.Precision.HIGHEST,
            out_sharding=explicit_sharding(out),
        )
        terms.append(spread.astype(out.dtype))
    return [out], [add_tangents(terms, out)]


def _grouped_transpose(cotangents: Any, *leaves: Any, operation: Grouped) -> Any:
    a, b, _, bias = operation.tree.unflatten(leaves[:-1])
    dgrad.check_linear(a, bias, operation.quantize)
    rest = [None] * (len(leaves) - 1)
    if is_zero(cotangents[0]):
        return [None, *rest]
    transposed = GroupedTranspose(jax.tree.structure(b), a.aval.dtype.name, operation.kernel)
    (pulled,) = primitive.bind(transpose_p, transposed, cotangents[0], *leaves[1:])
    return [place_like(pulled, a.aval), *rest]


def _transpose_transpose(
    cotangents: Any, linear: Any, *leaves: Any, operation: GroupedTranspose
) -> Any:
    rest = [None] * len(leaves)
    if is_zero(cotangents[0]):
        return [None, *rest]
    operands = Operands(cotangents[0], operation.tree.unflatten(leaves[:-1]))
    pushed = grouped_product(operands, leaves[-1], linear.aval.dtype.name, kernel=operation.kernel)
    return [place_like(pushed, linear.aval), *rest]


def _batch(mapped_p: Any, operands: Any, dims: Any, *, operation: Any) -> Any:
    """Rows that share their experts and sizes are interleaved. Anything else is a loop."""
    x, *rest, sizes = operands
    row_scales = getattr(operation, "quantize", None) and any(
        jnp.ndim(scale)
        for scale in jax.tree.leaves(operation.tree.unflatten(operands[:-1]).a_global)
    )
    if all(dim is None for dim in dims[1:]) and x.dtype != jnp.uint8 and not row_scales:
        x = jnp.moveaxis(x, dims[0], 1)
        m, count, k = x.shape
        serve.check_sizes("grouped_matmul", "M, times the mapped axis,", (m * count,))
        larger = jnp.clip(sizes, 0, m) * count
        (out,) = primitive.bind(mapped_p, operation, x.reshape(m * count, k), *rest, larger)
        return [out.reshape(m, count, out.shape[-1])], [1]

    def one(slices: dict[int, jax.Array]) -> jax.Array:
        return primitive.bind(
            mapped_p, operation, *(slices.get(*pair) for pair in enumerate(operands))
        )[0]

    mapped = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    return [lax.map(one, mapped)], [0]


ad.primitive_jvps[grouped_p] = _grouped_jvp
ad.primitive_transposes[grouped_p] = _grouped_transpose
batching.primitive_batchers[grouped_p] = functools.partial(_batch, grouped_p)
ad.primitive_jvps[transpose_p] = functools.partial(linear_jvp, transpose_p)
ad.primitive_transposes[transpose_p] = _transpose_transpose
batching.primitive_batchers[transpose_p] = functools.partial(_batch, transpose_p)
