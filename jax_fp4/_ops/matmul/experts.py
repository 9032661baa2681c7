"""Computes one shard of a grouped product, or of either of its gradients.

Every device gets all the group sizes, and works out which of its rows go to which of its experts.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.operand import as_operand, flat_global_scale
from jax_fp4._backend import serve
from jax_fp4._ops.matmul.product import EXPERT, ROW, Inputs, Names, Product
from jax_fp4._primitive.signature import Labels, Signature, Split
from jax_fp4._reference.groups import group_bounds
from jax_fp4_kernels.core.problem import Matmul, Operand


def problem(product: Product, inputs: Inputs) -> Matmul:
    return as_problem(product, inputs)[0]


def matmul(product: Product, inputs: Inputs, platform: str, k_axes: Names) -> jax.Array:
    """Rows of `a [M, K]` times their experts in `b [G, N, K]`, plus extras of shape `[G, N]`."""
    whole, buffers = as_problem(product, inputs)
    options = product.kernel, product.exact, k_axes + product.k_axes
    if not k_axes:
        return serve.serve(whole, buffers, platform, *options)[0]
    partial = serve.serve(serve.without_epilogue(whole), buffers, platform, *options)
    return serve.apply_epilogue(whole, lax.psum(partial, k_axes), buffers)[0]


def as_problem(product: Product, inputs: Inputs) -> tuple[Matmul, dict[str, jax.Array]]:
    (a, b, a_global, extras, sizes), quantize = inputs, product.quantize
    if isinstance(a, FP4Array):
        left, buffers = as_operand(a, "a", 0)
    else:
        left, buffers = Operand(a.dtype.name), {"a": a[None]}
    if quantize is not None and a_global is not None:
        covers, buffers["a_global"] = flat_global_scale(a_global, a.shape[:1], 0)
        quantize = dataclasses.replace(quantize, global_scale=covers)
    right, of_b = as_operand(b, "b", 1)
    buffers |= of_b | {"group_sizes": sizes} | extras.buffers
    count, n, k = b.shape
    sizes = count, a.shape[0], n, k
    options = extras.epilogue, quantize, True, product.round_b_to_fp8
    return Matmul(*sizes, left, right, product.out_dtype, *options), buffers


def on_shard(
    function: Callable[[Inputs], jax.Array], inputs: Inputs, signature: Signature, split: Split
) -> jax.Array:
    """Calls `function` with no mapped axes, and with group sizes for this shard's experts.

    Rows are rotated so that the first expert's come first. A result with rows is then rotated back
    and summed over the shards of the experts. Any other sum over the mesh is the caller's.
    """
    leaves, tree = jax.tree.flatten(inputs)
    in_tiles = isinstance(inputs.a, FP4Array) and inputs.a.layout != "plain"

    def unmapped(labels: Sequence[Labels], out: Labels, leaves: Sequence[jax.Array]) -> jax.Array:
        label = labels[0][0]  # The rows have every mapped axis, the outermost first.
        if label == ROW:
            return _on_own_groups(function, tree, leaves, labels, out, split)
        mapped = [own[:1] == (label,) for own in labels]
        labels = [own[is_mapped:] for own, is_mapped in zip(labels, mapped, strict=True)]
        inner = functools.partial(unmapped, labels, tuple(n for n in out if n != label))
        only_rows = mapped == [ROW in own for own in labels] and (label in out) == (ROW in out)
        if only_rows and not in_tiles:
            return _interleaved(inner, leaves, labels, out)

        def one(slices: dict[int, jax.Array]) -> jax.Array:
            return inner([slices.get(*pair) for pair in enumerate(leaves)])

        results = lax.map(one, {i: x for i, x in enumerate(leaves) if mapped[i]})
        return results if label in out else results.sum(0)

    (result,) = signature.results
    if 0 in result.shape or 0 in inputs.group_sizes.shape or _rows(inputs, signature.operands) == 0:
        shape = dict(zip(result.labels, result.shape, strict=True))
        if EXPERT in shape and EXPERT in split:  # The sizes are those of every shard's experts.
            shape[EXPERT] //= lax.axis_size(split[EXPERT])
        return jnp.zeros(tuple(shape.values()), result.dtype)
    return unmapped(signature.operands, result.labels, leaves)


def _rows(inputs: Inputs, labels: Sequence[Labels]) -> int:
    return inputs.a.shape[labels[0].index(ROW)]


def _interleaved(
    function: Callable[..., jax.Array], leaves: Sequence[Any], labels: Sequence[Labels], out: Labels
) -> jax.Array:
    """Interleaves the rows of a mapped axis, whose entries share experts and sizes, in one call."""
    count, rows = leaves[0].shape[0], leaves[0].shape[1 + labels[0].index(ROW)]
    serve.check_sizes("grouped_matmul", "M, times the mapped axis,", (rows * count,))
    merged = [
        lax.collapse(jnp.moveaxis(x, 0, own.index(ROW) + 1), own.index(ROW), own.index(ROW) + 2)
        if ROW in own
        else x
        for x, own in zip(leaves[:-1], labels, strict=False)
    ]
    most = (serve.SIZE_LIMIT - 1) // jax.core.max_dim(count, 1)
    result = function([*merged, jnp.clip(leaves[-1], 0, most) * count])
    if ROW not in out:
        return result
    at = out.index(ROW) - 1
    result = result.reshape(*result.shape[:at], rows, count, *result.shape[at + 1 :])
    return jnp.moveaxis(result, at + 1, 0)


def _on_own_groups(
    function: Callable[[Inputs], jax.Array],
    tree: Any,
    leaves: Sequence[jax.Array],
    labels: Sequence[Labels],
    out: Labels,
    split: Split,
) -> jax.Array:
    *leaves, sizes = leaves
    rows = _rows(tree.unflatten([*leaves, sizes]), labels)
    if ROW in split:
        bounds = group_bounds(sizes, rows * lax.axis_size(split[ROW]))
        starts, ends = (jnp.clip(x - rows * lax.axis_index(split[ROW]), 0, rows) for x in bounds)
        sizes = ends - starts
    if EXPERT not in split:
        return function(tree.unflatten([*leaves, sizes]))

    starts, ends = group_bounds(sizes, rows)
    count = sizes.size // lax.axis_size(split[EXPERT])
    first = count * lax.axis_index(split[EXPERT])
    leaves = [
        jnp.roll(x, -starts[first], 0) if ROW in own else x
        for x, own in zip(leaves, labels, strict=False)
    ]
    sizes = lax.dynamic_slice_in_dim(ends - starts, first, count)
    result = function(tree.unflatten([*leaves, sizes]))
    if ROW not in out:
        return result
    # Each row is zero on all shards but one, so this sum is exact.
    return lax.psum(jnp.roll(result, starts[first], 0), split[EXPERT])
